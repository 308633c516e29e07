import { useState } from "preact/hooks";
import { useCall } from "../api/load";
import type { Image } from "../api/types";
import { bytes, count, seconds } from "../lib/format";
import { imageTerm } from "../lib/query";
import { go, links } from "../lib/router";
import { Badge, Label, When } from "../parts/Badges";
import { Filter } from "../parts/Filter";
import { Empty, Pending } from "../parts/Notice";
import { Pager, pageOf } from "../parts/Pager";
import { Name, plainly } from "../parts/Text";

const PAGE_ROWS = 100;
const MAX_LABELS = 3;

const ORDERS = {
  used: (a: Image, b: Image) => (b.last_used ?? 0) - (a.last_used ?? 0),
  name: (a: Image, b: Image) => a.name.localeCompare(b.name),
  size: (a: Image, b: Image) => b.size_bytes - a.size_bytes,
  created: (a: Image, b: Image) => b.created - a.created,
};
type Order = keyof typeof ORDERS;

export function Images({ parameters }: { parameters: URLSearchParams }) {
  const loaded = useCall("images", {});
  const [wanted, setWanted] = useState(0);
  const text = parameters.get("q") ?? "";
  const showsAll = parameters.has("all");
  const order = (Object.keys(ORDERS) as Order[]).find((name) => name === parameters.get("sort")) ?? "used";
  if (!loaded.data) return <Pending of={loaded} />;

  const all = loaded.data.images;
  if (all.length === 0) {
    return (
      <Empty title="No images yet">
        <p>Pull one from a registry, or import a root file system.</p>
        <pre>{"dsec image pull python:3.12\ndsec image import rootfs.tar debian"}</pre>
      </Empty>
    );
  }
  const matches = (image: Image) =>
    (showsAll || !image.is_internal) &&
    [image.name, ...image.labels.map((pair) => pair.join("="))].some((name) => name.includes(text));
  const images = all.filter(matches).sort(ORDERS[order]);
  const { page, pages, shown } = pageOf(images, PAGE_ROWS, wanted);
  const heading = (name: Order, title: string, kind = "number") => (
    <th class={kind} aria-sort={order !== name ? "none" : name === "name" ? "ascending" : "descending"}>
      <a href={links.here({ sort: name })}>{title}</a>
    </th>
  );

  return (
    <>
      <Filter parameter="q" text={text} placeholder="Filter by name or label" />
      <div class="toolbar">
        <p class="tally">
          <strong>{count(images.length, "image")}</strong>
          {loaded.data.count > all.length && `among the newest ${all.length} of ${loaded.data.count}`}
        </p>
        <label>
          <input type="checkbox" checked={showsAll} onChange={() => go(links.here({ all: showsAll ? null : 1 }))} />
          With the build cache and temporary images
        </label>
      </div>
      {images.length === 0 ? (
        <Empty title="No image matches">
          <p>
            <a href={links.images()}>Show all</a>
          </p>
        </Empty>
      ) : (
        <div class="card scrolls">
          <table aria-label="Images">
            <thead>
              <tr>
                {heading("name", "Image", "")}
                <th class="grows">Labels</th>
                {heading("size", "Size")}
                <th class="number">In the store</th>
                {heading("created", "Created")}
                {heading("used", "Last use")}
                <th class="number">Removed after</th>
                <th class="number">Users</th>
              </tr>
            </thead>
            <tbody>
              {shown.map((image) => (
                <Row key={image.name} image={image} />
              ))}
            </tbody>
          </table>
        </div>
      )}
      <Pager page={page} pages={pages} onChange={setWanted} />
      <p class="hint">
        Images share layers, so their sizes add up to more than the store holds. To remove those that are no longer
        used, run <code>dsec image prune</code>.
      </p>
    </>
  );
}

function Row({ image }: { image: Image }) {
  const users = imageTerm(image.name);
  const none = <span class="muted">–</span>;
  return (
    <tr>
      <td>
        <a class="id" data-row href={links.search(users)}>
          <Name>{image.name}</Name>
        </a>{" "}
        {image.is_disk && <Badge of="disk" />} {image.is_shared && <Badge of="shared" />}
      </td>
      <td class="grows">
        <span class="labels">
          {image.labels.slice(0, MAX_LABELS).map((pair) => (
            <a key={pair[0]} class="label" title={plainly(pair.join("="))} href={links.images(pair.join("="))}>
              <Label pair={pair} />
            </a>
          ))}
          {image.labels.length > MAX_LABELS && <span class="muted">+{image.labels.length - MAX_LABELS}</span>}
        </span>
      </td>
      <td class="number" title={count(image.layers, "layer")}>
        {bytes(image.size_bytes)}
      </td>
      <td class="number">{bytes(image.stored_bytes)}</td>
      <td class="number muted">
        <When time={image.created} />
      </td>
      <td class="number">
        {image.is_in_use ? (
          <Badge of="in use" tone="busy" />
        ) : image.last_used === null ? (
          <span class="muted">never</span>
        ) : (
          <When time={image.last_used} />
        )}
      </td>
      <td class="number">{image.ttl_s === null ? none : `${seconds(image.ttl_s)} unused`}</td>
      <td class="number">
        {image.live_users > 0 && (
          <>
            <a href={links.search(`${users} state:live`)}>{image.live_users} live</a>
            {" · "}
          </>
        )}
        <a href={links.search(users)}>all</a>
      </td>
    </tr>
  );
}
