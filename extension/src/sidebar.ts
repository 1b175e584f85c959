// The sidebar: past diagnoses, and the catalogue of failures.

import * as vscode from "vscode";
import { registerCommand, showingErrors } from "./commands";
import type { Pages } from "./pages";
import type { Item, PageAddress, Run } from "./protocol";
import type { Server } from "./server";

const PASSED = new vscode.ThemeIcon("pass", new vscode.ThemeColor("testing.iconPassed"));
const ICONS: Record<string, vscode.ThemeIcon> = {
  failure: new vscode.ThemeIcon("error", new vscode.ThemeColor("list.errorForeground")),
  inconclusive: new vscode.ThemeIcon("question", new vscode.ThemeColor("firstfault.warning")),
  warning: new vscode.ThemeIcon("warning", new vscode.ThemeColor("firstfault.warning")),
  superseded: new vscode.ThemeIcon("history", new vscode.ThemeColor("descriptionForeground")),
  "no-failure": PASSED,
  fixed: PASSED,
};

/** The runs of one job, newest first. */
type Job = [Run, ...Run[]];

interface Category {
  name: string;
  entries: Item[];
}

export function registerSidebar(server: Server, pages: Pages): vscode.Disposable {
  const historyChanged = new vscode.EventEmitter<undefined>();
  const catalogueChanged = new vscode.EventEmitter<undefined>();
  const history = vscode.window.createTreeView<Job | Run>("firstfault.history", {
    treeDataProvider: {
      onDidChangeTreeData: historyChanged.event,
      getChildren: async (parent) =>
        Array.isArray(parent) ? parent : byJob(await server.request("history", {}).catch(() => [])),
      getTreeItem: (node) => (Array.isArray(node) ? jobRow(node) : runRow(node)),
    },
  });

  return vscode.Disposable.from(
    history,
    badgeUnseen(history, server, pages),
    vscode.window.registerTreeDataProvider<Category | Item>("firstfault.catalogue", {
      onDidChangeTreeData: catalogueChanged.event,
      getChildren: async (parent) =>
        parent && "entries" in parent
          ? parent.entries
          : byCategory(await server.request("catalogue", { query: "" }).catch(() => [])),
      getTreeItem: (node) => ("entries" in node ? categoryRow(node) : row("entry", node)),
    }),
    server.onNotification("historyChanged", () => historyChanged.fire(undefined)),
    server.onDidChangeState(() => {
      historyChanged.fire(undefined);
      catalogueChanged.fire(undefined);
    }),
    registerCommand("deleteDiagnosis", ({ id }: Item) => server.request("forget", { id })),
    registerCommand("clearHistory", async () => {
      const question = "Delete all of this workspace's diagnoses?";
      return (
        (await vscode.window.showWarningMessage(question, { modal: true }, "Delete")) && server.request("forget", {})
      );
    }),
    registerCommand("searchCatalogue", () => searchCatalogue(server, pages)),
  );
}

/** A notification fades after some seconds. The badge is still there when the user comes back. */
function badgeUnseen(view: vscode.TreeView<Job | Run>, server: Server, pages: Pages): vscode.Disposable {
  const unseen = new Set<string>();
  const update = (change: () => unknown) => {
    change();
    view.badge = { value: unseen.size, tooltip: "New diagnoses" };
  };
  return vscode.Disposable.from(
    server.onNotification("noticed", ({ id }) => update(() => id && !view.visible && unseen.add(id))),
    server.onNotification("historyChanged", ({ id, isDeleted }) =>
      update(() => isDeleted && (id ? unseen.delete(id) : unseen.clear())),
    ),
    pages.onDidShow(({ id }) => update(() => unseen.delete(id))),
    view.onDidChangeVisibility(() => update(() => unseen.clear())),
  );
}

function row(kind: PageAddress["kind"], { id, label, detail }: Item): vscode.TreeItem {
  const command = { title: "Open", command: "firstfault.showPage", arguments: [{ kind, id }] };
  return Object.assign(new vscode.TreeItem(label), { id: `${kind}:${id}`, tooltip: `${label}\n${detail}`, command });
}

function runRow(run: Run): vscode.TreeItem {
  const contextValue = run.canRerun ? "run.command" : "run";
  return Object.assign(row("report", run), { description: run.description, iconPath: ICONS[run.group], contextValue });
}

/** Its icon and command are those of its newest run, whose own row has little room for the command. */
function jobRow([{ job, folder, group, description }]: Job): vscode.TreeItem {
  const top = vscode.workspace.workspaceFolders?.length === 1 && vscode.workspace.workspaceFolders[0]?.uri.fsPath;
  const where = folder && folder !== top && vscode.workspace.asRelativePath(folder);
  return Object.assign(new vscode.TreeItem(job, vscode.TreeItemCollapsibleState.Expanded), {
    id: `job:${folder}:${job}`,
    description: [where, description !== job && description].filter(Boolean).join(" · "),
    tooltip: `${job}\n${folder}`,
    iconPath: ICONS[group],
  });
}

function byJob(runs: Run[]): Job[] {
  const jobs = new Map<string, Job>();
  for (const run of runs) {
    const key = `${run.folder}:${run.job}`;
    const newer = jobs.get(key);
    jobs.set(key, newer ? [...newer, run] : [run]);
  }
  return [...jobs.values()];
}

function categoryRow({ name, entries }: Category): vscode.TreeItem {
  const item = new vscode.TreeItem(name, vscode.TreeItemCollapsibleState.Collapsed);
  return Object.assign(item, { id: name, description: String(entries.length) });
}

function byCategory(items: Item[]): Category[] {
  const names = new Set(items.map((item) => item.group));
  return [...names].map((name) => ({ name, entries: items.filter((item) => item.group === name) }));
}

async function searchCatalogue(server: Server, pages: Pages): Promise<void> {
  const picker = vscode.window.createQuickPick<Item & vscode.QuickPickItem>();
  const search = async (query: string) => {
    const found = await server.request("catalogue", { query });
    if (query === picker.value) {
      // The server also matches on text that the rows do not show, so the picker must not filter again.
      picker.items = found.map((item) => ({ ...item, alwaysShow: true }));
    }
  };
  picker.placeholder = "Search known failures by symptom, or paste an error message";
  picker.onDidChangeValue((query) => showingErrors(() => search(query)));
  picker.onDidHide(() => picker.dispose());
  picker.onDidAccept(() => {
    const [picked] = picker.selectedItems;
    picker.hide();
    return showingErrors(() => picked && pages.show({ kind: "entry", id: picked.id }));
  });
  picker.show();
  await search("");
}
