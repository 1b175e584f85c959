// Starts the Python server, keeps it running, and carries requests to it.

import * as path from "node:path";
import * as vscode from "vscode";
import {
  CloseAction,
  DidChangeConfigurationNotification,
  ErrorAction,
  ErrorCodes,
  LanguageClient,
  ResponseError,
  RevealOutputChannelOn,
} from "vscode-languageclient/node";
import { openSetting, registerCommand, showMessage } from "./commands";
import { provideCodeActions } from "./fixes";
import { chosenPython, findInterpreter, onDidChoosePython } from "./interpreter";
import { addLauncherToPath, askForRunReports, writeLauncher } from "./launcher";
import type { Notifications, Requests } from "./protocol";
import { checkSettings, setting, tellOfSetting } from "./settings";

export type State = "starting" | "running" | "no-python" | "stopped";

const MAX_CRASHES = 5;
const CRASH_WINDOW_MS = 3 * 60_000;
const NO_PYTHON = "firstfault needs CPython 3.10 or later, and found none that it can use.";

export class Server {
  readonly log = vscode.window.createOutputChannel("firstfault", { log: true });
  state: State = "starting";

  private readonly stateChanged = new vscode.EventEmitter<State>();
  readonly onDidChangeState = this.stateChanged.event;
  private readonly notified = new vscode.EventEmitter<{ method: string; params: unknown }>();
  private readonly storage: string;
  private client?: LanguageClient;
  private settled = Promise.resolve();
  private isRestartQueued = false;
  private isDisposed = false;
  private crashes: number[] = [];
  private pythonChoice?: Promise<vscode.Disposable | undefined>;

  constructor(private readonly context: vscode.ExtensionContext) {
    this.storage = storageOf(context);
    addLauncherToPath(context, path.join(this.storage, "bin"));
    askForRunReports(context, this.storage);
    context.subscriptions.push(
      this.log,
      registerCommand("showLog", () => this.log.show(true)),
      this.onNotification("seeLog", ({ message }) => void this.offerLog("warning", message)),
      registerCommand("restart", () => {
        this.crashes = [];
        this.restart();
      }),
      vscode.workspace.onDidGrantWorkspaceTrust(() => this.restart()),
      vscode.workspace.onDidChangeConfiguration((change) => {
        if (change.affectsConfiguration("firstfault.python")) {
          this.restart();
        } else if (change.affectsConfiguration("firstfault")) {
          this.sendSettings();
        }
      }),
      vscode.workspace.onDidChangeWorkspaceFolders(() => this.sendSettings()),
    );
  }

  /** Waits out a start or restart that is under way. */
  async request<Name extends keyof Requests>(
    name: Name,
    params: Requests[Name][0],
    token?: vscode.CancellationToken,
  ): Promise<Requests[Name][1]> {
    for (let awaited; awaited !== this.settled;) {
      awaited = this.settled;
      await awaited;
    }
    if (!this.client) {
      throw new Error(this.state === "no-python" ? NO_PYTHON : "The firstfault server is not running. See its log.");
    }
    const method = `firstfault/${name}`;
    // An undefined token would be taken for a second parameter.
    const answer = token
      ? this.client.sendRequest<Requests[Name][1]>(method, params, token)
      : this.client.sendRequest<Requests[Name][1]>(method, params);
    return answer.catch((error: unknown) => {
      const wasCutOff = error instanceof ResponseError && error.code === ErrorCodes.PendingResponseRejected;
      throw wasCutOff
        ? new Error("The firstfault server stopped before it had finished. Run the command again.")
        : error;
    });
  }

  onNotification<Name extends keyof Notifications>(
    name: Name,
    listener: (params: Notifications[Name]) => void,
  ): vscode.Disposable {
    return this.notified.event(({ method, params }) => {
      if (method === `firstfault/${name}`) {
        listener(params as Notifications[Name]);
      }
    });
  }

  /** Requests that arrive during a restart collapse into one more. */
  restart(): void {
    if (this.isRestartQueued || this.isDisposed) {
      return;
    }
    this.isRestartQueued = true;
    this.settled = this.settled.then(async () => {
      this.isRestartQueued = false;
      this.setState("starting");
      await this.stop();
      try {
        await this.start();
      } catch (error) {
        this.log.error(`The server did not start: ${String(error)}`);
        this.setState("stopped");
      }
    });
  }

  async dispose(): Promise<void> {
    this.isDisposed = true;
    await this.stop();
    (await this.pythonChoice)?.dispose();
  }

  private async start(): Promise<void> {
    // -I and -S shut out the working directory, PYTHONPATH and site-packages: only bundled modules are imported.
    const entry = ["-I", "-S", this.context.asAbsolutePath(path.join("python", "entry.py"))];
    this.followPythonChoice();
    checkSettings();
    const { python, settingProblem } = await findInterpreter(entry, this.context.extensionPath, this.log);
    if (settingProblem) {
      tellOfSetting(settingProblem, "python", undefined, python && `firstfault is using ${python} instead.`);
    }
    if (!python) {
      this.setState("no-python");
      void offerPythonSetting();
      return;
    }
    await writeLauncher(path.join(this.storage, "bin"), [python, ...entry]).catch((error: unknown) => {
      this.log.warn(`Terminals will have no firstfault command: ${String(error)}`);
    });
    const client = this.createClient(python, [...entry, "server"], await lintSettings());
    await client.start();
    this.client = client;
    await client.sendRequest("firstfault/openStorage", { path: this.storage });
    this.setState("running");
  }

  /** In turn with the starts, so that a server which is starting with the old ones gets them too. */
  private sendSettings(): void {
    checkSettings();
    const send = async () => {
      const settings = { firstfault: await lintSettings() };
      await this.client?.sendNotification(DidChangeConfigurationNotification.type, { settings });
    };
    this.settled = this.settled.then(send).catch((error: unknown) => this.log.warn(String(error)));
  }

  private createClient(command: string, args: string[], settings: object): LanguageClient {
    const client = new LanguageClient(
      "firstfault",
      { command, args, options: { cwd: this.context.extensionPath } },
      {
        documentSelector: ["file", "untitled", "vscode-notebook-cell"].map((scheme) => ({
          scheme,
          language: "python",
        })),
        middleware: { provideCodeActions },
        outputChannel: this.log,
        revealOutputChannelOn: RevealOutputChannelOn.Never,
        initializationOptions: { clientCommands: true, trusted: vscode.workspace.isTrusted, ...settings },
        // Restarts go through `restart`, so that a new server gets its storage and the interpreter is looked up again.
        errorHandler: {
          error: () => ({ action: ErrorAction.Continue, handled: true }),
          closed: () => {
            this.recoverFromCrash();
            return { action: CloseAction.DoNotRestart, handled: true, message: "The server stopped unexpectedly." };
          },
        },
      },
    );
    for (const name of ["noticed", "historyChanged", "activity", "seeLog", "wrongRule"]) {
      const method = `firstfault/${name}`;
      client.onNotification(method, (params: unknown) => this.notified.fire({ method, params }));
    }
    return client;
  }

  private recoverFromCrash(): void {
    this.client = undefined;
    this.crashes = [...this.crashes.filter((time) => Date.now() - time < CRASH_WINDOW_MS), Date.now()];
    if (this.crashes.length < MAX_CRASHES) {
      this.restart();
      return;
    }
    this.setState("stopped");
    void this.offerLog("error", "The firstfault server keeps crashing, and was left stopped.");
  }

  private async offerLog(level: "warning" | "error", message: string): Promise<void> {
    if (await showMessage(level, message, "Show Log")) {
      this.log.show(true);
    }
  }

  private async stop(): Promise<void> {
    const client = this.client;
    this.client = undefined;
    await client
      ?.dispose()
      .catch((error: unknown) => this.log.warn(`The server did not stop cleanly: ${String(error)}`));
  }

  /** The Python extension may be absent, asleep or barred by trust at one start and there at the next. */
  private followPythonChoice(): void {
    const subscribe = () => onDidChoosePython(() => this.restart()).catch(() => undefined);
    this.pythonChoice = Promise.resolve(this.pythonChoice).then((subscription) => subscription ?? subscribe());
  }

  private setState(state: State): void {
    this.state = state;
    this.stateChanged.fire(state);
  }
}

/** The settings of each folder, and those for all other files. */
async function lintSettings(): Promise<object> {
  const folders = (vscode.workspace.workspaceFolders ?? []).map(({ uri }) => uri);
  const settingsOf = async (resource?: vscode.Uri) => ({
    uri: resource?.toString(),
    assumeFp16: setting("assumeFp16", resource),
    ignore: setting("ignore", resource),
    checkWholeProject: setting("checkWholeProject", resource),
    trainingPython: await chosenPython(resource ?? folders[0]),
  });
  const [others, ...own] = await Promise.all([undefined, ...folders].map(settingsOf));
  return { ...others, folders: own };
}

async function offerPythonSetting(): Promise<void> {
  if (await showMessage("error", NO_PYTHON, "Choose Python")) {
    openSetting("firstfault.python", true);
  }
}

/** On a remote, the workspace's folder gets a suffix such as `-1` while the host of the last connection lives on. */
function storageOf({ storageUri, globalStorageUri }: vscode.ExtensionContext): string {
  if (!storageUri) {
    return globalStorageUri.fsPath;
  }
  const { dir, base } = path.parse(storageUri.fsPath);
  return path.join(path.dirname(dir), path.basename(dir).replace(/(?<=.)-\d+$/, ""), base);
}
