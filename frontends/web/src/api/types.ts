// What the calls in frontends/src/ui/ take and give. A time is in seconds since the Unix epoch.

export type Pairs = [name: string, value: string][];

export interface Session {
  version: string;
  /** Null for whoever sees everything. */
  project: string | null;
}

export interface NodeStatus {
  id: string | null;
  name: string | null;
  state: string | null;
  seats: number;
  seats_taken: number;
  queued: number;
  memory_bytes: number;
  memory_available_bytes: number;
  backends: string[];
}

/** By a metric's name without `dsec_`, and its labels' values, with spaces between them. */
export type Samples = Record<string, number>;

export interface Fault {
  message: string;
  blame: string;
}

export interface Summary {
  id: string;
  project: string;
  backend: string;
  image: string;
  state: string;
  labels: Pairs;
  parent: string | null;
  service: string | null;
  created: number;
  ended: number | null;
  end_reason: Fault | null;
  outcome: string;
  commands: number;
  cpu_s: number;
  stalled_s: number;
}

export interface Filter {
  labels: Pairs;
  states: string[];
  outcomes: string[];
  id?: string;
  image?: string;
  blame?: string;
  stalled_s?: number;
  since?: number;
  until?: number;
  parent?: string;
  group?: string;
  node?: string;
}

export interface Mark {
  kind: string;
  after_step: number;
  time: number;
  checkpoint: string | null;
  parent: string | null;
  node: string | null;
}

export interface Sandbox {
  summary: Summary;
  settings: {
    node: string | null;
    layers: string[];
    memory_limit_bytes: number;
    cpu_cores_limit: number;
    network_rules: [target: string, allow: boolean][];
    warnings: string[];
    group: string | null;
    services: [name: string, sandbox: string | null][];
    main_exit_code: number | null;
  };
  marks: Mark[];
  usage: { memory_bytes: number; pids: number } | null;
}

export interface Exit {
  status: string;
  code: number;
  duration_s: number;
  cpu_s: number;
  stalled_s: number;
  max_rss_bytes: number;
  dropped_bytes: number;
}

export interface Step {
  number: number;
  started: number;
  command: string;
  command_bytes: number;
  /** Of the whole command, which `command` may clip. */
  fingerprint: string;
  is_clipped: boolean;
  cwd: string | null;
  user: string | null;
  variables: string[];
  timeout_s: number | null;
  session: number | null;
  exit: Exit | null;
  fault: Fault | null;
  refusals: { kind: string; target: string; count: number }[];
}

/** If `tail` is empty, `head` is all of it. */
export interface Ends {
  bytes: number;
  head: string;
  tail: string;
}

export interface Preview {
  stdout: Ends;
  stderr: Ends;
  is_incomplete: boolean;
}

export type Part = "command" | "stdout" | "stderr";

export interface ChangedFile {
  path: string;
  difference: string;
  mode: number;
  size_bytes: number;
  is_abridged: boolean;
}

export interface Point {
  mark: Mark;
  /** Of a checkpoint that can still be restored. */
  kept: { expires: number | null; has_processes: boolean } | null;
}

export interface Copy {
  summary: Summary;
  checkpoint: string | null;
}

export interface Image {
  name: string;
  is_internal: boolean;
  is_disk: boolean;
  is_in_use: boolean;
  is_shared: boolean;
  layers: number;
  size_bytes: number;
  stored_bytes: number;
  created: number;
  last_used: number | null;
  ttl_s: number | null;
  labels: Pairs;
  live_users: number;
}

export type Action =
  | { action: "pause" | "resume" | "stop" | "checkpoint"; sandbox: string }
  | { action: "rollback"; sandbox: string; checkpoint: string }
  | { action: "restore"; checkpoint: string };

type Nothing = Record<string, never>;
type Named = { sandbox: string };
type Size = { rows: number; columns: number };

/** The calls that answer with JSON. */
export interface Calls {
  session: [Nothing, Session];
  overview: [Nothing, { samples: Samples; nodes: NodeStatus[] }];
  search: [Partial<Filter> & { limit: number; after?: [created: number, id: string] }, Summary[]];
  sandbox: [Named, Sandbox];
  changes: [Named, { files: ChangedFile[]; is_abridged: boolean }];
  act: [Action, string | null];
  steps: [Named & { step: number }, { steps: Step[]; has_more: boolean }];
  preview: [Named & { step: number }, Preview];
  branches: [Named, { marks: Point[]; copies: Copy[]; has_more: boolean }];
  images: [Nothing, { images: Image[]; count: number }];
  type: [Named & { job: number; base64: string }, null];
  resize: [Named & Size & { job: number }, boolean];
}

/** Those that answer with bytes. */
export interface Streams {
  screen: Named;
  text: Named & { step: number; part: Part };
  terminal: Named & Size;
}
