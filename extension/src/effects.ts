// Carries out what the server decided after a click: open a line, type a command, copy, say something.

import * as vscode from "vscode";
import { offerToChat } from "./chat";
import { registerCommand, showMessage } from "./commands";
import { applyEdits, savePaths } from "./edits";
import { chosenPython } from "./interpreter";
import type { Click, Effect, Place, Shell } from "./protocol";
import type { Server } from "./server";

const SHELL_START_TIMEOUT_MS = 5_000;

export class Effects {
  private readonly commands: vscode.Disposable;
  /** The terminal that holds a typed command which the user has not started yet. */
  private waiting?: vscode.Terminal;

  constructor(private readonly server: Server) {
    this.commands = vscode.Disposable.from(
      registerCommand("verifyFix", async (path: string, line: number) => {
        await savePaths([path]);
        await this.perform(await server.request("verifyFix", { path, line, ...(await shellFor(path)) }));
      }),
      registerCommand("probeFile", async (given?: string) => {
        const path = given ?? vscode.window.activeTextEditor?.document.uri.fsPath;
        if (path) {
          await savePaths([path]);
          await this.perform(await server.request("probeFile", { path, ...(await shellFor(path)) }));
        }
      }),
      registerCommand("fixProject", async () => {
        const path = (await projectInView())?.fsPath;
        if (path) {
          await this.perform(await server.request("fixProject", { path, shell: vscode.env.shell }));
        }
      }),
      vscode.window.onDidStartTerminalShellExecution(({ terminal }) => {
        if (terminal === this.waiting) {
          this.waiting = undefined;
        }
      }),
    );
  }

  /** Hands a click in a report to the server, which checks it against that report. */
  async act(id: string, click: Click, column?: vscode.ViewColumn): Promise<void> {
    if (click.action === "apply" && click.cell && click.path) {
      // Only an open cell can be edited. If it does not open, the server says why the fix is not made.
      await vscode.workspace.openNotebookDocument(vscode.Uri.file(click.path)).then(undefined, () => undefined);
    }
    await this.perform(await this.server.request("act", { id, click, ...(await shellFor(click.path)) }), column);
  }

  dispose(): void {
    this.commands.dispose();
  }

  private async perform(effect: Effect, column?: vscode.ViewColumn): Promise<void> {
    if (effect.edit) {
      await applyEdits(effect.edit);
      void vscode.commands.executeCommand("setContext", "firstfault.hasAppliedFix", true);
    }
    if (effect.save) {
      await savePaths(effect.save);
    }
    if (effect.open) {
      await openPlace(effect.open, column);
    }
    if (effect.type) {
      await this.typeCommand(effect.type.text, effect.type.cwd ?? undefined);
    }
    if (effect.clipboard) {
      await vscode.env.clipboard.writeText(effect.clipboard);
    }
    if (effect.chat) {
      await offerToChat(effect.chat);
    }
    if (effect.message) {
      void showMessage("info", effect.message);
    }
  }

  /** Always in a new terminal: in an old one the text could join a half-typed line, or feed a running job. */
  private async typeCommand(text: string, cwd?: string): Promise<void> {
    if (this.waiting?.shellIntegration) {
      this.waiting.dispose(); // with shell integration, we know that nothing was started in it
    }
    const terminal = vscode.window.createTerminal({ name: "firstfault", cwd });
    terminal.show();
    await shellReady(terminal);
    terminal.sendText(text, false);
    this.waiting = terminal;
  }
}

export async function openPlace(
  { path, line, cell }: Place,
  viewColumn?: vscode.ViewColumn,
  preserveFocus = false,
): Promise<void> {
  const options = { viewColumn, preserveFocus, selection: new vscode.Range(line - 1, 0, line - 1, 0) };
  if (cell) {
    const notebook = await vscode.workspace.openNotebookDocument(vscode.Uri.file(path));
    const range = new vscode.NotebookRange(cell - 1, cell);
    const editor = await vscode.window.showNotebookDocument(notebook, {
      viewColumn,
      preserveFocus,
      selections: [range],
    });
    editor.revealRange(range, vscode.NotebookEditorRevealType.InCenterIfOutsideViewport);
    await vscode.commands.executeCommand("vscode.open", notebook.cellAt(cell - 1).document.uri, options);
    return;
  }
  // Unlike showTextDocument, this opens notebooks, and logs too large to be handed to extensions.
  await vscode.commands.executeCommand("vscode.open", vscode.Uri.file(path), options);
}

/** The Python file in view, or else a folder of the workspace. */
async function projectInView(): Promise<vscode.Uri | undefined> {
  const document = vscode.window.activeTextEditor?.document;
  if (document?.languageId === "python" && document.uri.scheme === "file") {
    return document.uri;
  }
  const folders = vscode.workspace.workspaceFolders ?? [];
  return (folders.length > 1 ? await vscode.window.showWorkspaceFolderPick() : folders[0])?.uri;
}

async function shellFor(path?: string): Promise<Shell> {
  return { shell: vscode.env.shell, python: await chosenPython(path ? vscode.Uri.file(path) : undefined) };
}

function shellReady(terminal: vscode.Terminal): Promise<void> {
  return new Promise((resolve) => {
    const finish = () => {
      listener.dispose();
      clearTimeout(timer);
      resolve();
    };
    const timer = setTimeout(finish, SHELL_START_TIMEOUT_MS);
    const listener = vscode.window.onDidChangeTerminalShellIntegration((change) => {
      if (change.terminal === terminal) {
        finish();
      }
    });
  });
}
