// Finds the Python that runs the server. In order: the setting, the Python extension's choice, PATH.

import { execFile, type ExecFileException } from "node:child_process";
import { existsSync, realpathSync, statSync } from "node:fs";
import { homedir } from "node:os";
import * as path from "node:path";
import { promisify } from "node:util";
import * as vscode from "vscode";
import { setting } from "./settings";

const CHECK_TIMEOUT_MS = 30_000; // a first start from a network disk is slow
const PYTHON_EXTENSION_TIMEOUT_MS = 10_000;
// Clusters often keep an old `python3` beside a newer `python3.N`.
const NAMES = ["python3", "python", "py", ...[15, 14, 13, 12, 11, 10].map((minor) => `python3.${String(minor)}`)];
const SPAWN_ERRORS: Partial<Record<string, string>> = {
  ENOENT: "there is no such file",
  ENOTDIR: "there is no such file",
  EACCES: "it is not a program that you may run",
};

interface PythonExtension {
  environments: {
    getActiveEnvironmentPath(resource?: vscode.Uri): { path: string };
    resolveEnvironment(path: { path: string }): Promise<{ executable: { uri?: vscode.Uri } } | undefined>;
    onDidChangeActiveEnvironmentPath: vscode.Event<unknown>;
  };
}

interface Lookup {
  python?: string;
  /** Why the interpreter that the setting names was passed over. */
  settingProblem?: string;
}

/** `entry` is the arguments that start firstfault; it knows which interpreters its libraries fit. */
export async function findInterpreter(entry: string[], cwd: string, log: vscode.LogOutputChannel): Promise<Lookup> {
  const lookup: Lookup = {};
  for await (const [origin, candidate] of candidates()) {
    try {
      if (!vscode.workspace.isTrusted && isInWorkspace(candidate)) {
        throw new Error("it is inside a workspace that is not trusted");
      }
      if (isFolder(candidate)) {
        throw new Error("it is a folder with no Python in it");
      }
      const options = { cwd, timeout: CHECK_TIMEOUT_MS, windowsHide: true };
      const { stdout } = await promisify(execFile)(candidate, [...entry, "--which-python"], options);
      const python = answerIn(stdout);
      log.info(`Using ${python}, from ${origin}.`);
      return { ...lookup, python };
    } catch (error) {
      log.info(`Passed over, from ${origin}: ${candidate}: ${reason(error)}`);
      if (origin === "the setting") {
        lookup.settingProblem = `firstfault.python cannot be used, since ${reason(error)}: ${candidate}.`;
      }
    }
  }
  return lookup;
}

async function* candidates(): AsyncGenerator<[origin: string, path: string]> {
  // The manifest restricts this setting, so a workspace's value arrives only with trust.
  const given = setting("python").trim();
  if (given) {
    yield ["the setting", interpreterIn(resolveSetting(given))];
  }
  const chosen = await chosenPython(vscode.workspace.workspaceFolders?.[0]?.uri);
  if (chosen) {
    yield ["the Python extension", chosen];
  }
  for (const found of NAMES.flatMap(onPath)) {
    yield ["PATH", found];
  }
}

function resolveSetting(given: string): string {
  const folder = vscode.workspace.workspaceFolders?.[0]?.uri.fsPath ?? homedir();
  const expanded = given.replace(/^~(?=[/\\])/, homedir).replace("${workspaceFolder}", () => folder);
  const isBareName = expanded === path.basename(expanded);
  return (isBareName ? onPath(expanded)[0] : undefined) ?? path.resolve(folder, expanded);
}

/** An environment's folder, or its `bin`, stands for its interpreter. */
function interpreterIn(file: string): string {
  const inside = ["bin/python", "bin/python3", "Scripts/python.exe", "python.exe", "python", "python3"];
  const found = isFolder(file) ? inside.map((name) => path.join(file, name)) : [];
  return found.find((each) => existsSync(each) && !isFolder(each)) ?? file;
}

function isFolder(file: string): boolean {
  return existsSync(file) && statSync(file).isDirectory();
}

/** The last line, since a wrapper may print lines of its own first. */
function answerIn(output: string): string {
  const line = output.trim().split("\n").at(-1) ?? "";
  if (!/^".+"$/.test(line)) {
    throw new Error("it is not a Python");
  }
  return JSON.parse(line) as string;
}

function onPath(name: string): string[] {
  const file = process.platform === "win32" && !name.endsWith(".exe") ? `${name}.exe` : name;
  const folders = (process.env.PATH ?? "").split(path.delimiter).filter((folder) => path.isAbsolute(folder));
  return [...new Set(folders)].map((folder) => path.join(folder, file)).filter((found) => existsSync(found));
}

function isInWorkspace(file: string): boolean {
  return [file, realpathSync(file)].some((spelling) => vscode.workspace.getWorkspaceFolder(vscode.Uri.file(spelling)));
}

function reason(error: unknown): string {
  const { code, killed, stderr, message } = error as ExecFileException & { stderr?: string };
  if (killed) {
    return `it gave no answer in ${String(CHECK_TIMEOUT_MS / 1000)} seconds`;
  }
  if (typeof code === "string") {
    return SPAWN_ERRORS[code] ?? `it cannot be started (${code})`;
  }
  const said = stderr?.trim().split("\n").at(-1);
  if (said?.startsWith("this build")) {
    return said; // entry.py's own words
  }
  return stderr === undefined ? message : `it is not a working Python${said ? ` (${said})` : ""}`;
}

/** The interpreter that the Python extension has selected for a file or folder. */
export async function chosenPython(resource?: vscode.Uri): Promise<string | undefined> {
  const ask = async () => {
    const environments = (await pythonExtension())?.environments;
    const environment = await environments?.resolveEnvironment(environments.getActiveEnvironmentPath(resource));
    return environment?.executable.uri?.fsPath;
  };
  const timeout = new Promise<undefined>((resolve) => setTimeout(resolve, PYTHON_EXTENSION_TIMEOUT_MS, undefined));
  return Promise.race([ask().catch(() => undefined), timeout]);
}

export async function onDidChoosePython(listener: () => void): Promise<vscode.Disposable | undefined> {
  return (await pythonExtension())?.environments.onDidChangeActiveEnvironmentPath(listener);
}

async function pythonExtension(): Promise<PythonExtension | undefined> {
  const extension = vscode.extensions.getExtension<PythonExtension>("ms-python.python");
  if (!extension || !vscode.workspace.isTrusted) {
    return undefined;
  }
  // It is heavy, so it is not woken in a project that has no Python in it.
  const isWanted = extension.isActive || (await vscode.workspace.findFiles("**/*.py", undefined, 1)).length > 0;
  return isWanted ? extension.activate() : undefined;
}
