import { useChat } from "@ai-sdk/react";
import {
  lastAssistantMessageIsCompleteWithToolCalls as hasAnswers,
  lastAssistantMessageIsCompleteWithApprovalResponses as hasApprovals,
} from "ai";
import { useEffect, useRef, useState } from "react";
import { type Conversation, type Message, messageOf, type Page } from "./api";
import { Composer, type Draft } from "./Composer";
import { Answer, Question } from "./Messages";

const WAITS: Record<string, string> = {
  action: "Waiting for someone else…",
  budget: "The budget has run out. The answer goes on once there is more.",
  capacity: "Waiting for a free model…",
  delegate: "Waiting for a helper…",
  paused: "Paused.",
  queued: "Waiting for the answer before this one…",
  retry: "The model is in trouble. Trying again…",
  timer: "Sleeping…",
};

type Props = { conversation: Conversation; page: Page; first?: Draft; onChange: () => void };

export function Chat({ conversation, page, first, onChange }: Props) {
  const [before, setBefore] = useState(page.before);
  const [wait, setWait] = useState<string | null>(null);
  const [problem, setProblem] = useState(page.error);
  const chat = useChat<Message>({
    id: conversation.id,
    messages: page.messages,
    transport: conversation.transport,
    throttle: 30,
    sendAutomaticallyWhen: (state) => hasApprovals(state) || hasAnswers(state),
    onData: (part) => part.type === "data-wait" && setWait(part.data.reason),
    onFinish: () => {
      setWait(null);
      onChange();
    },
  });
  const { messages, status, error, sendMessage, resumeStream } = chat;
  const last = messages.at(-1);
  const isBusy = status === "submitted" || status === "streaming";
  const isCutOff = error instanceof TypeError;
  const fail = (cause: unknown) => setProblem(messageOf(cause));

  useEffect(() => {
    conversation.turnToResume = page.activeTurnId;
    if (first) sendMessage(first);
    else if (page.activeTurnId) resumeStream();
  }, [conversation, page, first, sendMessage, resumeStream]);

  // Sending a message again never makes a second turn, and a resumed answer replaces its beginning.
  useEffect(() => {
    if (!(error instanceof TypeError)) return;
    conversation.turnToResume = last?.metadata?.turnId ?? null;
    const timer = setTimeout(() => (last?.role === "user" ? sendMessage() : resumeStream()), 1000);
    return () => clearTimeout(timer);
  }, [error, last, conversation, sendMessage, resumeStream]);

  const log = useRef<HTMLDivElement>(null);

  async function send(draft: Draft) {
    setProblem(null);
    log.current?.scrollTo({ top: 0 });
    sendMessage(draft);
  }

  async function loadEarlier(cursor: string) {
    const earlier = await conversation.load(cursor);
    chat.setMessages((later) => [...earlier.messages, ...later]);
    setBefore(earlier.before);
  }

  function fork(turnId: string, text?: string) {
    conversation.fork(turnId, text).then((id) => location.assign(`#${id}`), fail);
  }

  return (
    <>
      <div className="log" ref={log}>
        <div role="log" aria-label="Messages" aria-busy={isBusy}>
          {before && (
            <button type="button" className="quiet" onClick={() => loadEarlier(before).catch(fail)}>
              Load earlier messages
            </button>
          )}
          {messages.map((message, index) => {
            // A message that this page sent learns its turn from the answer after it.
            const turnId = message.metadata?.turnId ?? messages[index + 1]?.metadata?.turnId;
            const redo = turnId && !isBusy ? (text?: string) => fork(turnId, text) : undefined;
            return message.role === "user" ? (
              <Question key={message.id} message={message} onEdit={redo} />
            ) : (
              <Answer key={message.id} message={message} chat={chat} onRegenerate={redo} />
            );
          })}
          <p role="status" className="hint">
            {isCutOff && "The connection was lost. Reconnecting…"}
            {isBusy && (wait ? WAITS[wait] : <span className="pulse">Working…</span>)}
          </p>
          {((error && !isCutOff) || problem) && (
            <p role="alert" className="error">
              {problem ?? messageOf(error)}
            </p>
          )}
        </div>
      </div>
      {/* Hanging up would leave the turn running, so stopping is a request of its own. */}
      <Composer
        onSend={send}
        onStop={isBusy ? () => conversation.cancel().catch(fail) : undefined}
      />
    </>
  );
}
