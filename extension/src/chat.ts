// The editor's chat: firstfault's tools for its assistant, and a text put into its box.

import * as vscode from "vscode";
import { showMessage } from "./commands";
import type { Server } from "./server";

const OPEN_CHAT = "workbench.action.chat.open";
const PREFIX = "firstfault_";

/** The API for tools. It came with VS Code 1.95, so the types of 1.93 lack it. */
interface ToolApi {
  lm?: {
    registerTool?(
      name: string,
      tool: { invoke(options: { input?: object }, token: vscode.CancellationToken): Promise<unknown> },
    ): vscode.Disposable;
  };
  LanguageModelToolResult?: new (parts: unknown[]) => unknown;
  LanguageModelTextPart?: new (text: string) => unknown;
}

interface Manifest {
  contributes?: { languageModelTools?: { name: string }[]; chatParticipants?: { isDefault?: boolean }[] };
}

export function registerTools(server: Server, extension: vscode.Extension<unknown>): vscode.Disposable {
  const { lm, LanguageModelToolResult: Result, LanguageModelTextPart: Text } = vscode as unknown as ToolApi;
  // Before 1.95, `registerTool` may be there as a proposal, which throws. The two classes tell them apart.
  if (!lm?.registerTool || !Result || !Text) {
    return vscode.Disposable.from();
  }
  const register = lm.registerTool.bind(lm);
  const tools = (extension.packageJSON as Manifest).contributes?.languageModelTools ?? [];
  return vscode.Disposable.from(
    ...tools.map(({ name }) =>
      register(name, {
        async invoke({ input }, token) {
          const call = { name: name.slice(PREFIX.length), input: JSON.stringify(input ?? {}) };
          const answer = await server.request("callTool", call, token);
          if (!answer) {
            throw new vscode.CancellationError();
          }
          return new Result([new Text(answer.text)]);
        },
      }),
    ),
  );
}

/** Puts the text into the chat's box, for the person to read and send. Without a chat, it goes to the clipboard. */
export async function offerToChat(text: string): Promise<void> {
  if (await hasChat()) {
    await vscode.commands.executeCommand(OPEN_CHAT, { query: text, isPartialQuery: true });
    return;
  }
  await vscode.env.clipboard.writeText(text);
  void showMessage("info", "This editor has no chat, so the brief was copied. Paste it to your assistant.");
}

/** The command alone says little: it is there even where it has no chat to open, and then does nothing. */
async function hasChat(): Promise<boolean> {
  // An editor that has this setting brings its own chat. An older one gets it from an extension.
  const isDisabled = vscode.workspace.getConfiguration("chat").get<boolean>("disableAIFeatures");
  const isProvided = () =>
    vscode.extensions.all.some((extension) =>
      (extension.packageJSON as Manifest).contributes?.chatParticipants?.some((participant) => participant.isDefault),
    );
  return !(isDisabled ?? !isProvided()) && (await vscode.commands.getCommands(true)).includes(OPEN_CHAT);
}
