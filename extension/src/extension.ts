// The shell around the Python server: it hands over what the user points at, and shows what comes back.

import * as vscode from "vscode";
import { registerTools } from "./chat";
import { registerCommand, showingErrors, showMessage } from "./commands";
import { Effects } from "./effects";
import { registerFixes } from "./fixes";
import { registerInputs } from "./inputs";
import { Pages } from "./pages";
import type { Notifications } from "./protocol";
import { Server } from "./server";
import { registerSidebar } from "./sidebar";
import { registerStatus } from "./status";
import { registerTerminals, terminalInUse } from "./terminals";
import { registerWarnings } from "./warnings";

const WALKTHROUGH_LOAD_MS = 1_000;

let server: Server | undefined;
let areWalkthroughsLoaded = false;

export function activate(context: vscode.ExtensionContext): void {
  server = new Server(context);
  const effects = new Effects(server);
  const pages = new Pages(context.extensionUri, server, effects);
  context.subscriptions.push(
    effects,
    pages,
    registerFixes(),
    registerWarnings(server, pages),
    registerStatus(server),
    registerInputs(server, pages),
    registerTerminals(server, pages),
    registerSidebar(server, pages),
    registerTools(server, context.extension),
    server.onNotification("noticed", (notice) => void announce(pages, notice)),
    registerCommand("openWalkthrough", () => openWalkthrough(`${context.extension.id}#start`)),
  );
  server.restart();
}

export async function deactivate(): Promise<void> {
  await server?.dispose();
}

async function openWalkthrough(id: string): Promise<void> {
  const open = () => vscode.commands.executeCommand("workbench.action.openWalkthrough", id);
  await open();
  if (!areWalkthroughsLoaded) {
    // VS Code reads extensions' walkthroughs only once one is asked for. Meanwhile it shows its own, in a tab that
    // would keep that one's name and go back to it.
    areWalkthroughsLoaded = true;
    await new Promise((resolve) => setTimeout(resolve, WALKTHROUGH_LOAD_MS));
    const tab = vscode.window.tabGroups.activeTabGroup.activeTab;
    if (tab && tab.input === undefined && !tab.isDirty) {
      await vscode.window.tabGroups.close(tab);
    }
    await open();
  }
}

async function announce(pages: Pages, { id, level, message }: Notifications["noticed"]): Promise<void> {
  if ((await showMessage(level, message, ...(id ? ["Show Report"] : []))) && id) {
    // VS Code has moved the focus to the editor, where the next keys would change the code.
    const terminal = terminalInUse();
    await showingErrors(() => pages.show({ kind: "report", id }, "with code", Boolean(terminal)));
    terminal?.show();
  }
}
