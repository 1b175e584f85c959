// The status bar item: the server's state and its work, and the way to its log.

import * as vscode from "vscode";
import type { Server, State } from "./server";

const LOOKS: Record<State, { icon: string; words: string }> = {
  starting: { icon: "loading~spin", words: "is starting" },
  running: { icon: "pulse", words: "is running" },
  "no-python": { icon: "warning", words: "found no usable Python" },
  stopped: { icon: "error", words: "has stopped" },
};

export function registerStatus(server: Server): vscode.Disposable {
  const item = vscode.window.createStatusBarItem("status", vscode.StatusBarAlignment.Right);
  item.name = "firstfault";
  item.command = "firstfault.showLog";
  const show = (state: State, work?: string | null) => {
    const { icon, words } = work ? { icon: "sync~spin", words: `is running, and ${work}` } : LOOKS[state];
    const isDown = state === "no-python" || state === "stopped";
    item.text = `$(${icon}) firstfault${work ? `: ${work}` : ""}`;
    item.tooltip = `firstfault ${words}. Click for its log.`;
    item.accessibilityInformation = { label: `firstfault ${words}`, role: "button" };
    item.backgroundColor = isDown ? new vscode.ThemeColor("statusBarItem.warningBackground") : undefined;
    void vscode.commands.executeCommand("setContext", "firstfault.isDown", isDown);
  };
  show(server.state);
  item.show();
  return vscode.Disposable.from(
    item,
    server.onDidChangeState(show),
    server.onNotification("activity", ({ words }) => show(server.state, server.state === "running" ? words : null)),
  );
}
