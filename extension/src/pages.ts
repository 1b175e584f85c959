// The one panel, beside the code, that shows a report or a catalogue entry. The server writes the whole page.

import { randomBytes } from "node:crypto";
import * as vscode from "vscode";
import { registerCommand, showingErrors } from "./commands";
import { type Effects, openPlace } from "./effects";
import { Marker } from "./marker";
import type { Click, Diagnosed, Input, Item, PageAddress } from "./protocol";
import type { Server } from "./server";

const VIEW_TYPE = "firstfault.page";
const OPTIONS = { enableScripts: true, enableForms: false, localResourceRoots: [] };

export class Pages {
  private panel?: vscode.WebviewPanel;
  private shown?: { address: PageAddress; html: string };
  /** Pages load one after the other, so that a slow answer never covers a later one. */
  private loading: Promise<unknown> = Promise.resolve();
  private readonly showed = new vscode.EventEmitter<PageAddress>();
  readonly onDidShow = this.showed.event;
  private readonly marker = new Marker();
  private readonly listeners: vscode.Disposable;

  constructor(
    private readonly extensionUri: vscode.Uri,
    private readonly server: Server,
    private readonly effects: Effects,
  ) {
    this.listeners = vscode.Disposable.from(
      registerCommand("showPage", (address: PageAddress) => this.show(address, "with code", true)),
      registerCommand("copyReport", (item?: Item) => this.actOnReport("copy", item)),
      registerCommand("askAssistant", (item?: Item) => this.actOnReport("ask", item)),
      registerCommand("rerun", (item?: Item) => this.actOnReport("rerun", item)),
      server.onNotification("historyChanged", ({ id }) => void this.refresh(id)),
      // A new server has to be asked for the page before it goes on with a search that the last one left.
      server.onDidChangeState((state) => state === "running" && this.refresh(null)),
      vscode.window.registerWebviewPanelSerializer(VIEW_TYPE, {
        deserializeWebviewPanel: (panel, address: PageAddress | undefined) => this.restore(panel, address),
      }),
    );
  }

  async diagnose(input: Input): Promise<void> {
    await this.showReport(await this.server.request("diagnose", { ...input, atOnce: true }));
  }

  async showReport(diagnosed: Diagnosed): Promise<void> {
    if (diagnosed) {
      await showingErrors(() => this.show({ kind: "report", id: diagnosed.id }));
    }
  }

  /** "with code" also brings a report's line into view. That file is never given the focus. */
  async show(address: PageAddress, how: "alone" | "with code" = "alone", preserveFocus = false): Promise<void> {
    await this.inTurn(() => this.load(address, how));
    this.panel?.reveal(undefined, preserveFocus);
    this.showed.fire(address);
  }

  /** The column for code: any but the one that the report is in. */
  get codeColumn(): vscode.ViewColumn {
    return this.panel?.viewColumn === vscode.ViewColumn.One ? vscode.ViewColumn.Two : vscode.ViewColumn.One;
  }

  dispose(): void {
    this.listeners.dispose();
    this.showed.dispose();
    this.marker.dispose();
  }

  private get reportId(): string | undefined {
    return this.shown?.address.kind === "report" ? this.shown.address.id : undefined;
  }

  /** On a row of the history, or else on the report that is shown. */
  private actOnReport(action: string, item?: Item): Promise<void> {
    const id = item?.id ?? this.reportId;
    if (!id) {
      throw new Error("Open a report first.");
    }
    return this.effects.act(id, { action });
  }

  private inTurn(work: () => Promise<void>): Promise<void> {
    const done = this.loading.then(work);
    this.loading = done.catch(() => undefined);
    return done;
  }

  /** Null: whichever report is shown. One that has been deleted is closed. */
  private refresh(changed: string | null): Promise<void> {
    return this.inTurn(async () => {
      const id = this.reportId;
      if (id && (changed ?? id) === id) {
        await this.load({ kind: "report", id }, "if open").catch(() => void this.panel?.dispose());
      }
    });
  }

  /** After a reload of the window. */
  private restore(panel: vscode.WebviewPanel, address: PageAddress | undefined): Promise<void> {
    return this.inTurn(async () => {
      if (this.panel || !address) {
        panel.dispose();
        return;
      }
      this.panel = this.adopt(panel);
      await this.load(address, "alone").catch(() => void panel.dispose());
    });
  }

  private async load(address: PageAddress, how: "alone" | "with code" | "if open"): Promise<void> {
    const page = await this.server.request("page", { ...address, nonce: randomBytes(16).toString("hex") });
    if (how === "if open" && !this.panel) {
      return;
    }
    if (how === "with code" && page.place) {
      // First, or a new panel would take the code's column in an empty window.
      await showingErrors(() => page.place && openPlace(page.place, this.codeColumn, true));
    }
    const where = { viewColumn: vscode.ViewColumn.Beside, preserveFocus: true };
    this.panel ??= this.adopt(
      vscode.window.createWebviewPanel(VIEW_TYPE, "firstfault", where, { enableFindWidget: true }),
    );
    const isUpdate = this.shown?.address.kind === address.kind && this.shown.address.id === address.id;
    this.shown = { address, html: page.html };
    this.panel.title = page.title;
    this.marker.show(page.marks);
    if (isUpdate) {
      void this.panel.webview.postMessage(this.shown);
    } else {
      this.panel.webview.html = page.html;
    }
  }

  private async receive(message: "loaded" | Click): Promise<void> {
    const id = this.reportId;
    if (message === "loaded") {
      // A panel that comes back into view starts again from its first version.
      await this.panel?.webview.postMessage(this.shown);
    } else if (message.action === "entry") {
      await this.show({ kind: "entry", id: message.id ?? "" });
    } else if (id && (message.action === "apply" || message.action === "save")) {
      // In turn with the pages, so that each fix starts from what the last one left, and no page shows half of it.
      await this.inTurn(() => this.effects.act(id, message, this.codeColumn)).finally(() => this.refresh(id));
    } else if (id) {
      await this.effects.act(id, message, this.codeColumn);
    }
  }

  private adopt(panel: vscode.WebviewPanel): vscode.WebviewPanel {
    panel.webview.options = OPTIONS;
    panel.iconPath = vscode.Uri.joinPath(this.extensionUri, "extension", "media", "icon.png");
    panel.webview.onDidReceiveMessage((message: "loaded" | Click) => showingErrors(() => this.receive(message)));
    panel.onDidDispose(() => {
      this.panel = this.shown = undefined;
      this.marker.show([]);
    });
    return panel;
  }
}
