import { useEffect, useState } from "preact/hooks";
import { stream } from "../api/client";
import { useLoad } from "../api/load";
import type { Summary } from "../api/types";
import { Empty, Pending } from "../parts/Notice";

const PERIOD_MS = 1000;

export function Screen({ summary: { id, state, ended } }: { summary: Summary }) {
  const isOn = ended === null && state !== "paused";
  const load = async (signal: AbortSignal) => (await stream("screen", { sandbox: id }, signal)).blob();
  const loaded = useLoad(isOn ? id : null, load, { every: () => PERIOD_MS });
  const [url, setUrl] = useState<string>();
  useEffect(() => {
    if (!loaded.data) return;
    const made = URL.createObjectURL(loaded.data);
    setUrl(made);
    return () => URL.revokeObjectURL(made);
  }, [loaded.data]);

  if (ended !== null) return <Empty title="It has ended, so it has no screen" />;
  if (!isOn) return <Empty title="It is paused">Resume it to see its screen. Looking never wakes it.</Empty>;
  return (
    <>
      <Pending of={loaded} />
      {url && <img class="screen" src={url} alt="The VM's screen" />}
    </>
  );
}
