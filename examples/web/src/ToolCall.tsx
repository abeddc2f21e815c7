import type { UseChatHelpers } from "@ai-sdk/react";
import { getToolName, type ToolUIPart } from "ai";
import type { Message } from "./api";

type Props = { part: ToolUIPart; chat: UseChatHelpers<Message> };

const STATES: Record<ToolUIPart["state"], string> = {
  "input-streaming": "Preparing",
  "input-available": "Running",
  "approval-requested": "Needs your approval",
  "approval-responded": "Running",
  "output-available": "Done",
  "output-error": "Not done",
  "output-denied": "Denied",
};

function shown(value: unknown): string {
  return typeof value === "string" ? value : JSON.stringify(value, null, 2);
}

export function ToolCall({ part, chat }: Props) {
  const name = getToolName(part);
  if (name === "ask_user") return <Asking part={part} chat={chat} />;
  const approval = part.state === "approval-requested" ? part.approval : undefined;
  const decide = (approved: boolean) =>
    approval && chat.addToolApprovalResponse({ id: approval.id, approved });
  return (
    <section className={`tool ${part.state}`} aria-label={`Tool ${name}`}>
      <details open={Boolean(approval)}>
        <summary>
          {part.title ?? name} <span className="state">{STATES[part.state]}</span>
        </summary>
        <pre>{shown(part.input)}</pre>
        {(part.output ?? part.errorText) !== undefined && (
          <pre>{shown(part.output ?? part.errorText)}</pre>
        )}
      </details>
      {approval && (
        <div className="choices">
          <button type="button" className="primary" onClick={() => decide(true)}>
            Approve
          </button>
          <button type="button" onClick={() => decide(false)}>
            Deny
          </button>
        </div>
      )}
    </section>
  );
}

function Asking({ part, chat }: Props) {
  const { question, choices } = part.input as { question?: unknown; choices?: unknown };
  const isOpen = part.state === "input-available" && !part.providerExecuted;
  const answer = (output: string) =>
    chat.addToolOutput({ tool: "ask_user", toolCallId: part.toolCallId, output });
  return (
    <section className="tool" aria-label="Question">
      <p>{shown(question)}</p>
      {part.state === "output-available" && <p className="hint">You said: {shown(part.output)}</p>}
      {isOpen && Array.isArray(choices) && choices.length > 0 ? (
        <div className="choices">
          {choices.map((choice: string) => (
            <button key={choice} type="button" onClick={() => answer(choice)}>
              {choice}
            </button>
          ))}
        </div>
      ) : (
        isOpen && (
          <form className="choices" action={async (form) => answer(String(form.get("answer")))}>
            <input name="answer" aria-label="Your answer" required />
            <button type="submit" className="primary">
              Answer
            </button>
          </form>
        )
      )}
    </section>
  );
}
