// Calls to the chat's own backend, and to Turngate with the tokens that the backend gives.

import { DefaultChatTransport, type FileUIPart, type TextUIPart, type UIMessage } from "ai";

export type Message = UIMessage<
  { turnId?: string },
  { wait: { reason: string | null }; steering: { parts: (TextUIPart | FileUIPart)[] } }
>;
export type Summary = { id: string; title: string; isBranch: boolean };
export type Page = {
  messages: Message[];
  before: string | null;
  activeTurnId: string | null;
  error: string | null;
};

async function answerTo<T>(url: string, options: RequestInit): Promise<T> {
  const response = await fetch(url, options);
  if (!response.ok) throw new Error(await response.text());
  return (response.status === 204 ? undefined : await response.json()) as T;
}

export function backend<T>(method: string, path: string, body?: object): Promise<T> {
  return answerTo(`/api${path}`, { method, body: body && JSON.stringify(body) });
}

export function messageOf(error: unknown): string {
  if (error instanceof TypeError) return "The server cannot be reached.";
  const text = error instanceof Error ? error.message : String(error);
  try {
    return JSON.parse(text).error.message;
  } catch {
    return text;
  }
}

const { turngateUrl } = await backend<{ turngateUrl: string }>("GET", "/settings");

/** One session, as the page may use it. */
export class Conversation {
  readonly transport: DefaultChatTransport<Message>;
  /** Naming the turn gets its whole answer, even if that has ended since the page last heard. */
  turnToResume: string | null = null;
  private readonly url: string;
  private token = { value: "", renewAt: 0 };

  constructor(readonly id: string) {
    this.url = `${turngateUrl}/v1/ui/${encodeURIComponent(id)}`;
    this.transport = new DefaultChatTransport({
      api: this.url,
      headers: () => this.headers(),
      // Turngate has the history, so there is no need to send it.
      prepareSendMessagesRequest: ({ messages }) => ({ body: { message: messages.at(-1) } }),
      prepareReconnectToStreamRequest: () => ({
        api: `${this.url}/stream?turn=${this.turnToResume ?? ""}`,
      }),
    });
  }

  private async headers(): Promise<Record<string, string>> {
    if (Date.now() >= this.token.renewAt) {
      const path = `/chats/${encodeURIComponent(this.id)}/token`;
      const { token, seconds } = await backend<{ token: string; seconds: number }>("POST", path);
      this.token = { value: token, renewAt: Date.now() + (seconds * 1000) / 2 };
    }
    return { authorization: `Bearer ${this.token.value}` };
  }

  async load(before = ""): Promise<Page> {
    return answerTo(`${this.url}/messages?before=${before}`, { headers: await this.headers() });
  }

  async cancel(): Promise<void> {
    return answerTo(`${this.url}/cancel`, { method: "POST", headers: await this.headers() });
  }

  /** Returns the id of a new session, in which that turn runs again. */
  async fork(turnId: string, text?: string): Promise<string> {
    return (await backend<Summary>("POST", `/chats/${this.id}/fork`, { turnId, text })).id;
  }
}
