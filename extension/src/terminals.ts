// Streams what commands print to the server, which decides whether any of it matters.

import { homedir } from "node:os";
import * as path from "node:path";
import * as vscode from "vscode";
import { openSetting, registerCommand, showingErrors, showMessage } from "./commands";
import type { Pages } from "./pages";
import type { CommandOutput } from "./protocol";
import type { Server } from "./server";
import { setting } from "./settings";

const MAX_UNSENT_CHARACTERS = 16_000_000;
const BATCH_MS = 100;
const OUTPUT_STARTS = "\x1b]633;C";
const NO_SHELL_INTEGRATION =
  "This terminal has no shell integration, so firstfault cannot see its commands. Select the error and run " +
  "Diagnose Selection, or save the output to a file and run Diagnose File.";

interface ErrorLink extends vscode.TerminalLink {
  terminal: number;
  line: string;
}

export function registerTerminals(server: Server, pages: Pages): vscode.Disposable {
  const relays = new WeakMap<vscode.TerminalShellExecution, Relay>();
  // A terminal's next command, and its closing, must reach the server after the end of its last one.
  const endings = new WeakMap<vscode.Terminal, Promise<void> | undefined>();
  const diagnoseText = (text: string) => pages.diagnose({ text, name: "terminal" });

  return vscode.Disposable.from(
    vscode.window.onDidStartTerminalShellExecution(({ terminal, execution }) => {
      inUse = terminal;
      if (isWatching()) {
        relays.set(execution, new Relay(server, terminal, execution, endings.get(terminal)));
      }
    }),
    vscode.window.onDidEndTerminalShellExecution(({ terminal, execution, exitCode }) =>
      endings.set(terminal, relays.get(execution)?.end(exitCode)),
    ),
    vscode.window.onDidChangeTextEditorSelection(({ kind }) => {
      const { Keyboard, Mouse } = vscode.TextEditorSelectionChangeKind;
      inUse = kind === Keyboard || kind === Mouse ? undefined : inUse;
    }),
    vscode.window.onDidCloseTerminal(async (terminal) => {
      await endings.get(terminal);
      await server.request("terminalClosed", { terminal: idOf(terminal) }).catch(() => undefined);
    }),
    vscode.window.registerTerminalLinkProvider({
      async provideTerminalLinks({ terminal, line }): Promise<ErrorLink[]> {
        const span = server.state === "running" ? await server.request("errorLink", { line }) : null;
        const link = span && new vscode.TerminalLink(span.start, span.length, "Diagnose with firstfault");
        return link ? [Object.assign(link, { terminal: idOf(terminal), line })] : [];
      },
      handleTerminalLink: ({ terminal, line }: ErrorLink) =>
        showingErrors(async () => pages.showReport(await server.request("diagnoseTerminal", { terminal, line }))),
    }),
    registerCommand("diagnoseTerminalSelection", async () => {
      const text = await terminalSelection();
      return text ? diagnoseText(text) : void showMessage("info", "Select a traceback or some log lines first.");
    }),
    registerCommand("diagnoseLastFailed", async () => {
      const terminal = vscode.window.activeTerminal;
      if (terminal && !terminal.shellIntegration && !seenCommandsIn.has(terminal)) {
        void explainShellIntegration();
        return;
      }
      const diagnosed = await server.request("diagnoseTerminal", { terminal: terminal && idOf(terminal) });
      if (diagnosed) {
        return pages.showReport(diagnosed);
      }
      // The command ran unwatched, or ended before its output could be read. The terminal still has it.
      const text = terminal && (await copiedBy("workbench.action.terminal.copyLastCommandOutput"));
      return text ? diagnoseText(text) : void showMessage("info", "No command has failed in a terminal yet.");
    }),
  );
}

/** Sends one command's output in order, a batch at a time, holding a bounded amount while the server is busy. */
class Relay {
  private unsent = "";
  private dropped = 0;
  private isQueued = false;
  private shellPid?: number;
  private readonly cwd?: string;
  private readonly read: Promise<void>;

  constructor(
    private readonly server: Server,
    private readonly terminal: vscode.Terminal,
    private readonly execution: vscode.TerminalShellExecution,
    private sent = Promise.resolve(),
  ) {
    // VS Code 1.93 learns a shell's folder only once its first command has ended.
    this.cwd = execution.cwd?.fsPath ?? (seenCommandsIn.has(terminal) ? undefined : startingFolder(terminal));
    seenCommandsIn.add(terminal);
    void terminal.processId.then((pid) => (this.shellPid = pid));
    this.read = this.readAll(); // at once: what is printed before the first read is lost
    // A job whose output goes to a file prints nothing here, and the server must see that file as it starts.
    this.sent = this.sent.then(() => this.send({ ended: false }));
  }

  async end(exitCode: number | undefined): Promise<void> {
    await this.read;
    await this.sent;
    await this.send({ ended: true, exitCode });
  }

  private async readAll(): Promise<void> {
    let isFirst = true;
    for await (const chunk of this.execution.read()) {
      // In 1.93 the echo of the command line may come first, and would count as a line of its output.
      this.unsent += isFirst ? chunk.slice(Math.max(0, chunk.indexOf(OUTPUT_STARTS))) : chunk;
      isFirst = false;
      if (this.unsent.length > MAX_UNSENT_CHARACTERS) {
        this.dropped += MAX_UNSENT_CHARACTERS / 2;
        this.unsent = this.unsent.slice(MAX_UNSENT_CHARACTERS / 2);
      }
      if (!this.isQueued) {
        this.isQueued = true;
        this.sent = this.sent.then(async () => {
          await new Promise((resolve) => setTimeout(resolve, BATCH_MS));
          this.isQueued = false;
          await this.send({ ended: false });
        });
      }
    }
  }

  private async send(ending: Pick<CommandOutput, "ended" | "exitCode">): Promise<void> {
    const { execution, terminal, unsent: text, dropped, cwd, shellPid } = this;
    this.unsent = "";
    this.dropped = 0;
    const command = { id: idOf(execution), terminal: idOf(terminal), commandLine: execution.commandLine.value };
    if (isWatching()) {
      await this.server
        .request("commandOutput", { ...command, cwd, shellPid, text, dropped, ...ending })
        .catch((error: unknown) => this.server.log.debug(`Terminal output was not read: ${String(error)}`));
    }
  }
}

const seenCommandsIn = new WeakSet<vscode.Terminal>();
const ids = new WeakMap<object, number>();
let lastId = 0;
let inUse: vscode.Terminal | undefined;

/** The terminal that started the last command, unless the user has since turned to a file or another terminal. */
export function terminalInUse(): vscode.Terminal | undefined {
  return inUse === vscode.window.activeTerminal ? inUse : undefined;
}

function startingFolder(terminal: vscode.Terminal): string | undefined {
  const { cwd } = terminal.creationOptions as vscode.TerminalOptions;
  const usual = vscode.workspace.getConfiguration("terminal.integrated").get<string | null>("cwd") ?? "";
  const given = typeof cwd === "object" ? cwd.fsPath : (cwd ?? usual);
  const root = vscode.workspace.workspaceFolders?.[0]?.uri.fsPath ?? homedir();
  return given.includes("${") ? undefined : path.resolve(root, given);
}

function idOf(thing: vscode.Terminal | vscode.TerminalShellExecution): number {
  const id = ids.get(thing) ?? ++lastId;
  ids.set(thing, id);
  return id;
}

function isWatching(): boolean {
  return setting("watchTerminals");
}

/** Whether the keys would go to the terminal's selection. No API tells, but Copy takes what has the focus. */
export async function isTerminalSelectionFocused(inEditor: string): Promise<boolean> {
  const squeezed = (text: string) => text.replace(/\s/g, "");
  return (
    Boolean(await terminalSelection()) &&
    squeezed(await copiedBy("editor.action.clipboardCopyAction")) !== squeezed(inEditor)
  );
}

async function terminalSelection(): Promise<string | undefined> {
  const terminal = vscode.window.activeTerminal;
  try {
    // A proposed API, which spares the clipboard where the editor allows it.
    if (terminal && "selection" in terminal && typeof terminal.selection === "string") {
      return terminal.selection;
    }
  } catch {
    // This editor does not allow it.
  }
  return terminal && copiedBy("workbench.action.terminal.copySelection");
}

/** What a built-in command puts on the clipboard. The clipboard's text is put back. */
async function copiedBy(command: string): Promise<string> {
  const saved = await vscode.env.clipboard.readText();
  await vscode.env.clipboard.writeText("");
  try {
    await vscode.commands.executeCommand(command);
    return await vscode.env.clipboard.readText();
  } finally {
    await vscode.env.clipboard.writeText(saved);
  }
}

async function explainShellIntegration(): Promise<void> {
  if (await showMessage("info", NO_SHELL_INTEGRATION, "Open Setting")) {
    openSetting("terminal.integrated.shellIntegration.enabled");
  }
}
