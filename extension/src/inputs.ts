// The ways in which a log gets to the server, but for terminals.

import * as vscode from "vscode";
import { registerCommand } from "./commands";
import { openPlace } from "./effects";
import type { Pages } from "./pages";
import type { Input } from "./protocol";
import type { Server } from "./server";
import { isTerminalSelectionFocused } from "./terminals";

const ERROR_OUTPUT = "application/vnd.code.notebook.error";
const STREAM_OUTPUTS = ["application/vnd.code.notebook.stdout", "application/vnd.code.notebook.stderr"];

export function registerInputs(server: Server, pages: Pages): vscode.Disposable {
  const diagnose = (input: Input) => pages.diagnose(input);
  const diagnosePaths = async (paths: string[]) => paths.length > 0 && diagnose({ paths });

  return vscode.Disposable.from(
    registerCommand("diagnoseSelection", async (fromEditorsMenu?: vscode.Uri) => {
      const selection = editorSelection();
      return selection && (fromEditorsMenu ?? !(await isTerminalSelectionFocused(selection.text ?? "")))
        ? diagnose(selection)
        : vscode.commands.executeCommand("firstfault.diagnoseTerminalSelection");
    }),
    registerCommand("diagnoseClipboard", async () =>
      diagnose({ text: await vscode.env.clipboard.readText(), name: "clipboard" }),
    ),
    registerCommand("diagnoseFile", async (clicked?: vscode.Uri, selected?: vscode.Uri[]) => {
      const document = clicked ? undefined : vscode.window.activeTextEditor?.document;
      return document && !isOnDisk(document)
        ? diagnose({ text: document.getText(), name: nameOf(document) })
        : diagnosePaths(await choosePaths("file", clicked ?? activeFile(), selected));
    }),
    registerCommand("diagnoseFolder", async (clicked?: vscode.Uri, selected?: vscode.Uri[]) =>
      diagnosePaths(await choosePaths("folder", clicked, selected)),
    ),
    registerCommand("followLog", async (clicked?: vscode.Uri, selected?: vscode.Uri[]) => {
      const paths = await choosePaths("file", clicked ?? activeFile(), selected);
      return paths.length > 0 && server.request("follow", { paths });
    }),
    registerCommand("findLogs", async () => diagnosePaths(await pickRecentLog(server))),
    registerCommand("diagnoseJob", async () => {
      const job = await vscode.window.showInputBox({
        title: "Diagnose Slurm Job",
        prompt: "The id that sbatch printed",
      });
      return job && diagnose({ job: job.trim() });
    }),
    registerCommand("diagnoseCell", (cell?: vscode.NotebookCell) => diagnose(cellOutput(cell ?? failedCell()))),
    vscode.notebooks.registerNotebookCellStatusBarItemProvider("jupyter-notebook", {
      provideCellStatusBarItems: diagnoseButton,
    }),
    registerCommand("diagnoseSample", async () => {
      const { log, folder } = await server.request("sample", {});
      await diagnose({ paths: [log], source: folder });
    }),
    registerCommand("openSampleModel", async () => {
      await openPlace({ path: (await server.request("sample", {})).model, line: 1 }, pages.codeColumn);
    }),
  );
}

function editorSelection(): Input | undefined {
  const editor = vscode.window.activeTextEditor;
  if (!editor || editor.selection.isEmpty) {
    return undefined;
  }
  const { document, selection } = editor;
  const origin = isOnDisk(document) ? { path: document.uri.fsPath, line: selection.start.line + 1 } : undefined;
  return { text: document.getText(selection), name: "selection", subject: `selection in ${nameOf(document)}`, origin };
}

function isOnDisk(document: vscode.TextDocument): boolean {
  return document.uri.scheme === "file" && !document.isDirty;
}

function nameOf({ uri }: vscode.TextDocument): string {
  return uri.path.slice(uri.path.lastIndexOf("/") + 1);
}

/** From the tab, because a very large file has no text editor that extensions can see. */
function activeFile(): vscode.Uri | undefined {
  const input = vscode.window.tabGroups.activeTabGroup.activeTab?.input;
  return input instanceof vscode.TabInputText && input.uri.scheme === "file" ? input.uri : undefined;
}

async function choosePaths(kind: "file" | "folder", clicked?: vscode.Uri, selected?: vscode.Uri[]): Promise<string[]> {
  const given = selected?.length ? selected : clicked && [clicked];
  const options = { canSelectFiles: kind === "file", canSelectFolders: kind === "folder", canSelectMany: true };
  return (given ?? (await vscode.window.showOpenDialog(options)) ?? []).map((uri) => uri.fsPath);
}

async function pickRecentLog(server: Server): Promise<string[]> {
  const logs = await server.request("recentLogs", {});
  if (logs?.length === 0) {
    throw new Error("No log files were found in this workspace.");
  }
  const placeHolder = "Choose a log to diagnose, newest first";
  const picked = logs && (await vscode.window.showQuickPick(logs, { placeHolder }));
  return picked ? [picked.id] : [];
}

function diagnoseButton(cell: vscode.NotebookCell): vscode.NotebookCellStatusBarItem[] {
  if (!hasFailed(cell)) {
    return [];
  }
  const button = new vscode.NotebookCellStatusBarItem("$(pulse) Diagnose", vscode.NotebookCellStatusBarAlignment.Left);
  button.command = { title: "Diagnose", command: "firstfault.diagnoseCell", arguments: [cell] };
  button.tooltip = "Find the first fault with firstfault";
  return [button];
}

function hasFailed(cell: vscode.NotebookCell): boolean {
  return cell.outputs.some((output) => output.items.some((item) => item.mime === ERROR_OUTPUT));
}

/** The selected cell if it failed, else the last one that did. */
function failedCell(): vscode.NotebookCell {
  const editor = vscode.window.activeNotebookEditor;
  const cells = editor ? [...editor.notebook.getCells(editor.selection), ...editor.notebook.getCells().reverse()] : [];
  const failed = cells.find(hasFailed);
  if (!failed) {
    throw new Error("No cell of the open notebook has failed.");
  }
  return failed;
}

function cellOutput(cell: vscode.NotebookCell): Input {
  const texts = cell.outputs
    .flatMap((output) => output.items)
    .map(({ mime, data }) => {
      if (mime === ERROR_OUTPUT) {
        const error = JSON.parse(Buffer.from(data).toString()) as { name: string; message: string; stack?: string };
        return `\n${error.stack || `${error.name}: ${error.message}`}\n`;
      }
      return STREAM_OUTPUTS.includes(mime) ? Buffer.from(data).toString() : "";
    });
  return {
    text: texts.join(""),
    name: "output",
    subject: `cell ${String(cell.index + 1)} of ${nameOf(cell.document)}`,
    notebook: cell.notebook.uri.scheme === "file" ? cell.notebook.uri.fsPath : undefined,
    executionCounts: cell.notebook.getCells().map((each) => each.executionSummary?.executionOrder ?? null),
  };
}
