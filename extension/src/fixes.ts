// Sends every code action through `applyEdits`. The language client would apply its edit to whatever the text has
// become: it drops the versions that the server gives, and a menu stays open while a file changes under it.

import * as vscode from "vscode";
import type { Middleware } from "vscode-languageclient/node";
import { registerCommand } from "./commands";
import { applyEdits, CHANGED } from "./edits";
import type { DocumentEdit } from "./protocol";

export function registerFixes(): vscode.Disposable {
  return registerCommand("applyQuickFix", (apply: () => Promise<void>) => apply());
}

export const provideCodeActions: Middleware["provideCodeActions"] = async (document, range, context, token, next) => {
  const { version } = document;
  const actions = await next(document, range, context, token);
  actions?.forEach((action, index) => {
    if (!(action instanceof vscode.CodeAction && action.edit)) {
      return;
    }
    // Only a request that the user made is worth the search for the imports that a fix frees, and has the checks.
    const askAgain = async () => {
      const asked = { ...context, triggerKind: vscode.CodeActionTriggerKind.Invoke };
      const fresh = (await next(document, range, asked, new vscode.CancellationTokenSource().token))?.[index];
      return fresh?.title === action.title && document.version === version ? editsOf(fresh) : undefined;
    };
    const apply = async () => {
      const edits = editsOf(action) ?? (await askAgain());
      if (!edits) {
        throw new Error(CHANGED);
      }
      await applyEdits(edits, document);
    };
    action.edit = undefined;
    action.command = { title: action.title, command: "firstfault.applyQuickFix", arguments: [apply] };
  });
  return actions;
};

/** The language client keeps an action's `data`, though its type does not say so. */
function editsOf(action: object): DocumentEdit[] | undefined {
  return (action as { data?: DocumentEdit[] }).data;
}
