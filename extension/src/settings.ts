// Reads firstfault's settings, and tells of wrong ones. The other side is server/firstfault/lsp/options.py.

import * as vscode from "vscode";
import { showMessage } from "./commands";

const DEFAULTS = {
  python: "",
  watchTerminals: true,
  assumeFp16: false,
  checkWholeProject: false,
  ignore: [] as string[],
};
const EXPECTED: Record<Name, string> = {
  python: "a path in quotes",
  watchTerminals: "true or false",
  assumeFp16: "true or false",
  checkWholeProject: "true or false",
  ignore: 'a list of rules, such as ["layernorm-half"]',
};
const IN_PYPROJECT = ["select", "exclude", "per-file-ignores", "perFileIgnores", "catalogue"];
const SHOWN_CHARACTERS = 40;

type Name = keyof typeof DEFAULTS;

/** What has been said and is still so. It is not said again. */
const told = new Set<string>();

/** A value of the wrong type counts as the default. */
export function setting<Key extends Name>(name: Key, resource?: vscode.Uri): (typeof DEFAULTS)[Key] {
  const value = vscode.workspace.getConfiguration("firstfault", resource).get(name);
  return fits(name, value) ? (value as (typeof DEFAULTS)[Key]) : DEFAULTS[name];
}

/** Tells of each name that is misspelt, and each value of the wrong type. */
export function checkSettings(): void {
  for (const resource of [undefined, ...(vscode.workspace.workspaceFolders ?? []).map(({ uri }) => uri)]) {
    const values = vscode.workspace.getConfiguration(undefined, resource).get<unknown>("firstfault");
    for (const [name, value] of typeof values === "object" && values ? Object.entries(values) : []) {
      const cause = mistakeIn(name, value);
      if (cause) {
        tellOfSetting(cause, name, resource);
      }
    }
  }
}

/** Shows the cause, and names the file that holds the setting, with a button that opens its line. */
export function tellOfSetting(cause: string, name: string, resource?: vscode.Uri, outcome?: string): void {
  const { label, open } = originOf(name, resource);
  const message = `${cause} It is in ${label}.${outcome ? ` ${outcome}` : ""}`;
  if (told.has(message)) {
    return;
  }
  told.add(message);
  const value = () => JSON.stringify(vscode.workspace.getConfiguration("firstfault", resource).get(name));
  const wrong = value();
  const listener = vscode.workspace.onDidChangeConfiguration(() => {
    if (value() !== wrong) {
      told.delete(message);
      listener.dispose();
    }
  });
  void showMessage("warning", message, "Open Setting").then(async (button) => {
    if (button) {
      await open();
      selectInEditor(`"firstfault.${name}"`);
    }
  });
}

/** For the file's folder, or for the user if it lies outside the workspace. */
export async function turnOffRule(rule: string, file: string): Promise<void> {
  const resource = vscode.Uri.file(file);
  const { WorkspaceFolder, Global } = vscode.ConfigurationTarget;
  const target = vscode.workspace.getWorkspaceFolder(resource) ? WorkspaceFolder : Global;
  const rules = new Set([...setting("ignore", resource), rule]);
  await vscode.workspace.getConfiguration("firstfault", resource).update("ignore", [...rules], target);
}

function fits(name: Name, value: unknown): boolean {
  return Array.isArray(DEFAULTS[name])
    ? Array.isArray(value) && value.every((item) => typeof item === "string")
    : typeof value === typeof DEFAULTS[name];
}

function mistakeIn(name: string, value: unknown): string | undefined {
  if (IN_PYPROJECT.includes(name)) {
    return `There is no setting firstfault.${name}; that belongs under [tool.firstfault] in pyproject.toml.`;
  }
  if (!Object.hasOwn(DEFAULTS, name)) {
    const names = Object.keys(DEFAULTS);
    const close = closest(name, names);
    const advice = close ? `did you mean firstfault.${close}?` : `the settings are ${names.join(", ")}.`;
    return `There is no setting firstfault.${name}; ${advice}`;
  }
  const shown = JSON.stringify(value).slice(0, SHOWN_CHARACTERS);
  return fits(name as Name, value) ? undefined : `firstfault.${name} must be ${EXPECTED[name as Name]}, not ${shown}.`;
}

/** The name that shares the most pairs of neighbouring letters, if that is a good part of them. */
function closest(word: string, names: string[]): string | undefined {
  const pairs = (text: string) => [...` ${text.toLowerCase()} `.matchAll(/(?=(..))/g)].map((match) => match[1]);
  const likeness = (name: string) =>
    (2 * pairs(word).filter((pair) => pairs(name).includes(pair)).length) / (pairs(word).length + pairs(name).length);
  return names.filter((name) => likeness(name) >= 0.5).sort((one, other) => likeness(other) - likeness(one))[0];
}

function originOf(name: string, resource?: vscode.Uri): { label: string; open: () => Thenable<unknown> } {
  const values: Record<string, unknown> = vscode.workspace.getConfiguration("firstfault", resource).inspect(name) ?? {};
  const { workspaceFile, workspaceFolders } = vscode.workspace;
  const settingsOf = (folder?: vscode.Uri) => folder && vscode.Uri.joinPath(folder, ".vscode", "settings.json");
  const file =
    (values.workspaceFolderValue !== undefined && settingsOf(resource)) ||
    (values.workspaceValue !== undefined && !workspaceFile && settingsOf(workspaceFolders?.[0]?.uri));
  if (file) {
    return { label: vscode.workspace.asRelativePath(file), open: () => vscode.window.showTextDocument(file) };
  }
  const byCommand = (label: string, command: string) => ({
    label,
    open: () => vscode.commands.executeCommand(`workbench.action.${command}`),
  });
  if (values.workspaceValue !== undefined) {
    return byCommand("the workspace's file", "openWorkspaceSettingsFile");
  }
  // Only newer editors tell the two apart. In a remote window, the interpreter's setting belongs to the machine.
  const isRemote = "globalRemoteValue" in values ? values.globalRemoteValue !== undefined : name === "python";
  return isRemote && vscode.env.remoteName
    ? byCommand("your remote settings.json", "openRemoteSettingsFile")
    : byCommand("your user settings.json", "openSettingsJson");
}

function selectInEditor(text: string): void {
  const editor = vscode.window.activeTextEditor;
  const start = editor?.document.getText().indexOf(text) ?? -1;
  if (editor && start >= 0) {
    const { document } = editor;
    editor.selection = new vscode.Selection(document.positionAt(start), document.positionAt(start + text.length));
    editor.revealRange(editor.selection);
  }
}
