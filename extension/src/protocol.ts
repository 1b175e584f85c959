// What the extension and the server say to each other beyond LSP. The other side is
// server/firstfault/lsp/diagnosis/messages.py.

/** A row of a list or a tree. */
export interface Item {
  id: string;
  label: string;
  description: string;
  detail: string;
  /** The tone of a diagnosis, or the category of a catalogue entry. */
  group: string;
}

/** A row of the history. Those with the same `job` and `folder` belong together. */
export interface Run extends Item {
  job: string;
  folder: string;
  canRerun: boolean;
}

/** Lines and a notebook's cells count from 1. */
export interface Place {
  path: string;
  line: number;
  cell?: number | null;
}

export interface Mark extends Place {
  message: string;
  tone: "failure" | "warning" | "fixed" | "superseded";
}

export interface PageAddress {
  kind: "report" | "entry" | "rule";
  id: string;
}

/** The `data-` attributes of a button in a page. */
export interface Click {
  action: string;
  id?: string;
  path?: string;
  cell?: number;
}

export interface Shell {
  shell: string;
  python?: string;
}

/** Changes to one file or cell, and the digest of the text that they were made for. */
export interface DocumentEdit {
  uri: string;
  digest: string;
  replacements: { range: [number, number, number, number]; text: string }[];
}

/** What the editor is to do after a click. */
export interface Effect {
  edit?: DocumentEdit[];
  save?: string[];
  open?: Place;
  type?: { text: string; cwd: string | null };
  clipboard?: string;
  /** For the chat's box, unsent. */
  chat?: string;
  message?: string;
}

export interface Input {
  text?: string;
  /** What evidence calls it. */
  name?: string;
  /** What the history calls it. */
  subject?: string;
  paths?: string[];
  job?: string;
  /** Where in a saved file `text` starts. */
  origin?: Place;
  /** The job's code, in place of the workspace. */
  source?: string;
  /** The notebook whose cell printed `text`, and the execution counts of its cells. */
  notebook?: string;
  executionCounts?: (number | null)[];
  /** Answer before the workspace has been searched for suspects. `historyChanged` says when it has. */
  atOnce?: boolean;
}

/** Null when the user cancelled, or there was nothing to diagnose. */
export type Diagnosed = { id: string } | null;

export interface CommandOutput {
  id: number;
  terminal: number;
  commandLine: string;
  /** The job's processes are found under it. */
  shellPid?: number;
  cwd?: string;
  text: string;
  /** Characters lost before `text` because the server could not keep up. */
  dropped: number;
  ended: boolean;
  exitCode?: number;
}

export interface Requests {
  openStorage: [{ path: string }, null];
  diagnose: [Input, Diagnosed];
  diagnoseTerminal: [{ terminal?: number; line?: string }, Diagnosed];
  follow: [Input, Diagnosed];
  sample: [object, { log: string; model: string; folder: string }];
  recentLogs: [object, Item[] | null];
  history: [object, Run[]];
  forget: [{ id?: string }, null];
  catalogue: [{ query: string }, Item[]];
  page: [PageAddress & { nonce: string }, { title: string; html: string; marks: Mark[]; place?: Place }];
  act: [Shell & { id: string; click: Click }, Effect];
  verifyFix: [Shell & Place, Effect];
  probeFile: [Shell & { path: string }, Effect];
  fixProject: [Shell & { path: string }, Effect];
  checkProject: [object, { files: number; warnings: number }];
  checkOpenFiles: [object, null];
  fixesOnSave: [{ uri: string }, DocumentEdit[]];
  /** `input` and `text` are JSON. Null when the user cancelled. */
  callTool: [{ name: string; input: string }, { text: string } | null];
  commandOutput: [CommandOutput, null];
  terminalClosed: [{ terminal: number }, null];
  errorLink: [{ line: string }, { start: number; length: number } | null];
}

export interface Notifications {
  noticed: { id?: string; level: "info" | "warning"; message: string };
  /** Null: all of it. */
  historyChanged: { id: string | null; isDeleted: boolean };
  /** The work in the background. Null: none. */
  activity: { words: string | null };
  /** A warning whose details are in the server's log. */
  seeLog: { message: string };
  /** A name under `firstfault.ignore` that is no rule's. */
  wrongRule: { cause: string; folder: string | null };
}
