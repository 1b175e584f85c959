// The whole project's warnings, a rule's page and its switch, and the fixes on a notebook's save.

import * as vscode from "vscode";
import { registerCommand, showingErrors, showMessage } from "./commands";
import { applyEdits } from "./edits";
import type { Pages } from "./pages";
import type { Server } from "./server";
import { tellOfSetting, turnOffRule } from "./settings";

const FIX_ALL_KINDS = ["source.fixAll.firstfault", "source.fixAll", "source"]; // the narrowest that is set decides

export function registerWarnings(server: Server, pages: Pages): vscode.Disposable {
  /** What the last command asked for. A new server has to be told again. */
  let asked: "checkProject" | "checkOpenFiles" | undefined;
  const isStillAsked = () => asked === "checkProject";
  return vscode.Disposable.from(
    registerCommand("checkProject", async () => {
      await vscode.commands.executeCommand("workbench.panel.markers.view.focus");
      const { files, warnings } = await server.request((asked = "checkProject"), {});
      if (isStillAsked()) {
        void showMessage("info", `firstfault found ${count(warnings, "warning")} in ${count(files, "file")}.`);
      }
    }),
    registerCommand("checkOpenFiles", () => server.request((asked = "checkOpenFiles"), {})),
    server.onDidChangeState((state) => {
      if (state === "running" && asked) {
        server.request(asked, {}).catch((error: unknown) => server.log.warn(String(error)));
      }
    }),
    vscode.workspace.onDidChangeConfiguration((change) => {
      asked = change.affectsConfiguration("firstfault.checkWholeProject") ? undefined : asked;
    }),
    registerCommand("explainRule", (id: string) => pages.show({ kind: "rule", id })),
    registerCommand("turnOffRule", turnOffRule),
    server.onNotification("wrongRule", ({ cause, folder }) =>
      tellOfSetting(cause, "ignore", folder ? vscode.Uri.parse(folder) : undefined),
    ),
    vscode.workspace.onWillSaveNotebookDocument((event) => {
      if (server.state === "running" && fixesOnSave(event)) {
        event.waitUntil(showingErrors(() => fixNotebook(server, event)));
      }
    }),
  );
}

/** VS Code itself applies `editor.codeActionsOnSave` to text files only. */
function fixesOnSave({ notebook, reason }: vscode.NotebookDocumentWillSaveEvent): boolean {
  const editor = vscode.workspace.getConfiguration("editor", { uri: notebook.uri, languageId: "python" });
  const given = editor.get<string[] | Record<string, unknown> | null>("codeActionsOnSave") ?? {};
  const choices = FIX_ALL_KINDS.map((kind) => (Array.isArray(given) ? given.includes(kind) || undefined : given[kind]));
  const choice = choices.find((each) => each !== undefined);
  return reason === vscode.TextDocumentSaveReason.Manual
    ? choice === true || choice === "explicit" || choice === "always"
    : reason === vscode.TextDocumentSaveReason.FocusOut && choice === "always";
}

async function fixNotebook(server: Server, { notebook, token }: vscode.NotebookDocumentWillSaveEvent): Promise<void> {
  const edits = await server.request("fixesOnSave", { uri: notebook.uri.toString() });
  if (edits.length > 0 && !token.isCancellationRequested) {
    await applyEdits(edits, notebook.cellAt(0).document);
  }
}

function count(number: number, noun: string): string {
  return `${number ? number.toLocaleString("en") : "no"} ${noun}${number === 1 ? "" : "s"}`;
}
