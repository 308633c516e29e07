import type { ComponentChildren } from "preact";
import type { Sandbox } from "../api/types";
import { bytes, count, date, now, number, seconds, shortId } from "../lib/format";
import { imageTerm } from "../lib/query";
import { links } from "../lib/router";
import { Badge, Labels, SandboxLink, State, When } from "../parts/Badges";
import { Name } from "../parts/Text";

function Fact({ name, children }: { name: string; children: ComponentChildren }) {
  return (
    <div>
      <dt>{name}</dt>
      <dd>{children}</dd>
    </div>
  );
}

/** Its children are its buttons. */
export function Heading({ sandbox, children }: { sandbox: Sandbox; children?: ComponentChildren }) {
  const { summary, settings, usage } = sandbox;
  const { id, end_reason } = summary;
  const limit = bytes(settings.memory_limit_bytes);
  const rules = settings.network_rules.map(([target, allow]) => (allow ? target : `not ${target}`));
  return (
    <header class="heading">
      <div class="title">
        <h1>
          <a href={links.sandbox(id)}>
            {shortId(id)}
            <span class="rest">{id.slice(shortId(id).length)}</span>
          </a>
        </h1>
        <Badge of={summary.outcome} />
        <State of={summary.state} />
        <span class="actions">{children}</span>
      </div>
      {summary.labels.length > 0 && <Labels of={summary.labels} />}
      <dl class="facts">
        <Fact name={summary.backend === "container" ? "Image" : `Image, as a ${summary.backend}`}>
          {[summary.image, ...settings.layers].map((image) => (
            <a key={image} href={links.search(imageTerm(image))}>
              <Name>{image}</Name>
            </a>
          ))}
        </Fact>
        <Fact name="Created">
          <When time={summary.created} />
        </Fact>
        <Fact name="Lived">{seconds((summary.ended ?? now()) - summary.created)}</Fact>
        <Fact name="Commands">{number(summary.commands)}</Fact>
        <Fact name="CPU">
          {seconds(summary.cpu_s)} <span class="muted">on {count(settings.cpu_cores_limit, "core")}</span>
        </Fact>
        <Fact name="Stall">{seconds(summary.stalled_s)}</Fact>
        <Fact name={usage ? "Memory" : "Memory limit"}>
          {usage ? bytes(usage.memory_bytes) : limit} {usage && <span class="muted">of {limit}</span>}
        </Fact>
        <Fact name="Network">
          <Name>{rules.join(", ") || "none"}</Name>
        </Fact>
        {settings.node && (
          <Fact name="Node">
            <a class="id" href={links.search(`node:${settings.node}`)}>
              {settings.node}
            </a>
          </Fact>
        )}
        {summary.project !== "default" && (
          <Fact name="Project">
            <Name>{summary.project}</Name>
          </Fact>
        )}
        {summary.parent && (
          <Fact name="Copy of">
            <SandboxLink id={summary.parent} />
          </Fact>
        )}
        {settings.main_exit_code !== null && <Fact name="Main process">exit {settings.main_exit_code}</Fact>}
        {settings.group && settings.group !== id && (
          <Fact name="Service">
            <Name>{summary.service ?? ""}</Name> of <SandboxLink id={settings.group} />
          </Fact>
        )}
        {settings.services.length > 0 && (
          <Fact name="Services">
            {settings.services.map(([name, service]) => (
              <a key={name} href={service ? links.sandbox(service) : links.search(`group:${id}`)}>
                <Name>{name}</Name>
              </a>
            ))}
          </Fact>
        )}
      </dl>
      {end_reason && summary.ended !== null && (
        <p class={summary.state === "lost" ? "notice fault" : "hint"}>
          {summary.state === "lost" ? <strong>Lost, blamed on the {end_reason.blame}</strong> : "Ended"} at{" "}
          {date(summary.ended)}: <Name>{end_reason.message.replace(`sandbox ${id}`, "it")}</Name>
        </p>
      )}
      {settings.warnings.map((warning) => (
        <p key={warning} class="notice">
          <Name>{warning}</Name>
        </p>
      ))}
    </header>
  );
}
