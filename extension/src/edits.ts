// The only way that firstfault changes a document. The other side is server/firstfault/lsp/checked_edits.py.

import { isUtf8 } from "node:buffer";
import { createHash } from "node:crypto";
import * as path from "node:path";
import * as vscode from "vscode";
import { showingErrors, showMessage } from "./commands";
import type { DocumentEdit } from "./protocol";

type File = vscode.TextDocument | vscode.NotebookDocument;

export const CHANGED = "The code has changed since this fix was offered, so it was not applied.";

/**
 * Makes all of the edits, or none if a text is not the one that its edit was made for. The next run reads the disk, so
 * the files are then saved, unless the edit stays within `typedIn`, or a file holds the user's own unsaved work.
 */
export async function applyEdits(edits: DocumentEdit[], typedIn?: vscode.TextDocument): Promise<void> {
  const targets = await Promise.all(edits.map(async (edit) => ({ ...edit, document: await openWhole(edit.uri) })));
  // Nothing is awaited from the check to the edit, and VS Code refuses an edit whose document changes on the way.
  const whole = new vscode.WorkspaceEdit();
  for (const { document, digest, replacements } of targets) {
    if (digestOf(document.getText()) !== digest) {
      throw new Error(CHANGED);
    }
    replacements.forEach(({ range, text }) => whole.replace(document.uri, new vscode.Range(...range), text));
  }
  const files = [...new Set(targets.map(({ document }) => fileOf(document)))];
  const holdsOwnWork = files.some((file) => file.isDirty);
  if (!(await vscode.workspace.applyEdit(whole))) {
    throw new Error(CHANGED);
  }
  if (typedIn && files.every((file) => file === fileOf(typedIn))) {
    return;
  }
  if (!holdsOwnWork) {
    await save(files);
  } else if (typedIn) {
    // Half of a fix on disk may not run at all, so none of it is saved. A report says so itself.
    const message = `The fix is not on disk until you save ${namesOf(files)}.`;
    void showMessage("warning", message, "Save").then((button) => showingErrors(() => button && save(files)));
  }
}

export function savePaths(paths: string[]): Promise<void> {
  const texts = vscode.workspace.textDocuments.filter(({ uri }) => uri.scheme === "file");
  const files = [...texts, ...vscode.workspace.notebookDocuments];
  const wanted = paths.map((file) => vscode.Uri.file(file).toString());
  return save(files.filter((file) => file.isDirty && wanted.includes(file.uri.toString())));
}

async function save(files: File[]): Promise<void> {
  const saved = await Promise.all(files.map(async (file) => file.save()));
  const failed = files.filter((file, index) => !saved[index] && file.isDirty);
  if (failed.length > 0) {
    throw new Error(`${namesOf(failed)} could not be saved, so a run still uses the old code.`);
  }
}

/** Refuses a file whose characters the editor could not decode: saving it would write those back as U+FFFD. */
async function openWhole(address: string): Promise<vscode.TextDocument> {
  const document = await vscode.workspace.openTextDocument(vscode.Uri.parse(address));
  const isSuspect = document.uri.scheme === "file" && document.getText().includes("\uFFFD");
  if (isSuspect && !isUtf8(await vscode.workspace.fs.readFile(document.uri))) {
    throw new Error(`${namesOf([document])} is not UTF-8. Reopen it with its encoding, and apply the fix again.`);
  }
  return document;
}

function digestOf(text: string): string {
  return createHash("sha256").update(text.replace(/\r\n?/g, "\n"), "utf16le").digest("hex");
}

/** A cell is saved with its notebook. */
function fileOf(document: vscode.TextDocument): File {
  const holds = (notebook: vscode.NotebookDocument) => notebook.getCells().some((cell) => cell.document === document);
  return vscode.workspace.notebookDocuments.find(holds) ?? document;
}

function namesOf(files: File[]): string {
  return files.map(({ uri }) => path.posix.basename(uri.path)).join(" and ");
}
