// Puts `firstfault` on the PATH of the editor's terminals, without touching the user's environment.

import { mkdir, rename, writeFile } from "node:fs/promises";
import { homedir } from "node:os";
import * as path from "node:path";
import * as vscode from "vscode";
import { batchFile } from "./batch";

/** The folder stays the same when the interpreter changes, so open terminals need no relaunch. */
export function addLauncherToPath(context: vscode.ExtensionContext, folder: string): void {
  const variables = context.environmentVariableCollection;
  variables.description = "Adds the `firstfault` command to PATH, and gets the reports of `firstfault run`";
  // Once more after the shell has started, because a login profile may set PATH afresh.
  const options = { applyAtProcessCreation: true, applyAtShellIntegration: true };
  variables.append("PATH", path.delimiter + folder, options);
}

/** `firstfault run` leaves its report there, and the server takes it when the command ends. */
export function askForRunReports(context: vscode.ExtensionContext, storage: string): void {
  context.environmentVariableCollection.replace("FIRSTFAULT_EDITOR_REPORTS", path.join(storage, "reports"));
}

export async function writeLauncher(folder: string, command: string[]): Promise<void> {
  await mkdir(folder, { recursive: true });
  const posix = command.map((word) => `'${word.replaceAll("'", `'\\''`)}'`).join(" ");
  await replace(path.join(folder, "firstfault"), `#!/bin/sh\nexec ${posix} "$@"\n`);
  if (process.platform === "win32") {
    await replace(path.join(folder, "firstfault.cmd"), batchFile(command, homedir()));
  }
}

/** A terminal may run the launcher at any moment, so it never sees half a file. */
async function replace(file: string, text: string): Promise<void> {
  const draft = `${file}.${String(process.pid)}`;
  await writeFile(draft, text, { mode: 0o755 });
  await rename(draft, file);
}
