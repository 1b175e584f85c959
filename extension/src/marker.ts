// Marks the lines that the open report points at.

import * as vscode from "vscode";
import type { Mark } from "./protocol";

export class Marker {
  private marks: Mark[] = [];
  private readonly decorations: Record<Mark["tone"], vscode.TextEditorDecorationType> = {
    failure: decoration("diffEditor.removedLineBackground", "editorError.foreground"),
    warning: decoration("editor.rangeHighlightBackground", "firstfault.warning"),
    fixed: decoration("diffEditor.insertedLineBackground", "charts.green"),
    superseded: decoration("editor.inactiveSelectionBackground", "descriptionForeground"),
  };
  private readonly listeners = vscode.Disposable.from(
    vscode.window.onDidChangeVisibleTextEditors(() => this.paint()),
    // After an edit the line is no longer the one that ran.
    vscode.workspace.onDidChangeTextDocument(({ document, contentChanges }) => {
      if (contentChanges.length > 0 && this.marks.some((mark) => isIn(document, mark))) {
        this.show(this.marks.filter((mark) => !isIn(document, mark)));
      }
    }),
  );

  show(marks: Mark[]): void {
    this.marks = marks;
    this.paint();
  }

  dispose(): void {
    vscode.Disposable.from(this.listeners, ...Object.values(this.decorations)).dispose();
  }

  private paint(): void {
    for (const editor of vscode.window.visibleTextEditors) {
      for (const [tone, type] of Object.entries(this.decorations)) {
        const marks = this.marks.filter((mark) => mark.tone === tone && isIn(editor.document, mark));
        editor.setDecorations(
          type,
          marks.map(({ line, message }) => ({
            range: editor.document.lineAt(Math.min(line, editor.document.lineCount) - 1).range,
            renderOptions: { after: { contentText: message } },
          })),
        );
      }
    }
  }
}

function decoration(background: string, foreground: string): vscode.TextEditorDecorationType {
  return vscode.window.createTextEditorDecorationType({
    isWholeLine: true,
    backgroundColor: new vscode.ThemeColor(background),
    outline: "1px dashed",
    outlineColor: new vscode.ThemeColor("contrastActiveBorder"),
    overviewRulerColor: new vscode.ThemeColor(foreground),
    after: { color: new vscode.ThemeColor(foreground), fontStyle: "italic", margin: "0 0 0 2em" },
  });
}

function isIn(document: vscode.TextDocument, { path, cell }: Mark): boolean {
  const file = vscode.Uri.file(path).toString();
  if (!cell) {
    return document.uri.toString() === file;
  }
  const notebook = vscode.workspace.notebookDocuments.find(({ uri }) => uri.toString() === file);
  return notebook?.getCells()[cell - 1]?.document === document;
}
