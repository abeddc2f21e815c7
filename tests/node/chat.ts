// The SDK's own chat, with nothing but its address set. It takes a command on each line of its
// input, and then prints its messages.

import { createInterface } from "node:readline";
import { AbstractChat, type ChatState, DefaultChatTransport, type UIMessage } from "ai";

const [url, token, id] = process.argv.slice(2);

class State implements ChatState<UIMessage> {
  status: ChatState<UIMessage>["status"] = "ready";
  error: Error | undefined;
  messages: UIMessage[] = [];
  pushMessage = (message: UIMessage) => this.replaceMessage(this.messages.length, message);
  popMessage = () => this.messages.pop();
  replaceMessage = (index: number, message: UIMessage) => {
    this.messages[index] = structuredClone(message);
  };
  snapshot = <T>(thing: T) => structuredClone(thing);
}

class Chat extends AbstractChat<UIMessage> {}

const transport = new DefaultChatTransport({
  api: `${url}/v1/ui/${id}`,
  headers: { authorization: `Bearer ${token}` },
  prepareReconnectToStreamRequest: ({ api, body }) => ({ api: `${api}/stream?${body?.query}` }),
});
const chat = new Chat({ id, transport, state: new State() });

for await (const line of createInterface({ input: process.stdin })) {
  const [command, given] = JSON.parse(line);
  if (command === "send") await chat.sendMessage(given ?? undefined);
  if (command === "approve") await chat.addToolApprovalResponse(given);
  if (command === "answer") await chat.addToolOutput(given);
  if (command === "regenerate") await chat.regenerate();
  if (command === "resume") await chat.resumeStream({ body: { query: given } });
  if (command === "load") chat.messages = given;
  console.log(JSON.stringify({ messages: chat.messages, error: chat.error?.message ?? null }));
}
