import type { UseChatHelpers } from "@ai-sdk/react";
import { type FileUIPart, isStaticToolUIPart } from "ai";
import { useState } from "react";
import Markdown, { type Components, defaultUrlTransform } from "react-markdown";
import remarkGfm from "remark-gfm";
import type { Message } from "./api";
import { onKeys } from "./Composer";
import { ToolCall } from "./ToolCall";

type Part = Message["parts"][number];

const OUTSIDE = { target: "_blank", rel: "noreferrer" };
// Markdown shows any HTML as text. An image stays a link, since loading it would tell its host.
const ELEMENTS: Components = {
  a: ({ href, children }) => (
    <a href={href} {...OUTSIDE}>
      {children}
    </a>
  ),
  img: ({ src, alt }) => (
    <a href={src} {...OUTSIDE}>
      {alt || "Image"}
    </a>
  ),
};

function File({ file }: { file: FileUIPart }) {
  const name = file.filename || String(file.providerMetadata?.turngate?.filename || "File");
  if (!file.url) return <span className="chip">{name} (no longer available)</span>;
  if (file.mediaType.startsWith("image/")) return <img src={file.url} alt={name} />;
  return (
    <a className="chip" href={file.url} download={name} {...OUTSIDE}>
      {name}
    </a>
  );
}

function textOf(parts: Part[]): string {
  return parts.flatMap((part) => (part.type === "text" ? [part.text] : [])).join("\n");
}

function Bubble({ parts }: { parts: Part[] }) {
  return (
    <div className="bubble">
      {parts.map((part) => part.type === "file" && <File key={part.url} file={part} />)}
      <p>{textOf(parts)}</p>
    </div>
  );
}

type QuestionProps = { message: Message; onEdit?: (text: string) => void };

export function Question({ message, onEdit }: QuestionProps) {
  const [edited, setEdited] = useState<string | null>(null);
  if (edited === null || !onEdit) {
    return (
      <article className="user" aria-label="You">
        <Bubble parts={message.parts} />
        {onEdit && (
          <button type="button" className="quiet" onClick={() => setEdited(textOf(message.parts))}>
            Edit
          </button>
        )}
      </article>
    );
  }
  return (
    <form
      className="row"
      onSubmit={(event) => {
        event.preventDefault();
        if (edited.trim()) onEdit(edited);
      }}
    >
      <textarea
        ref={(box) => box?.focus()}
        aria-label="Edited message"
        value={edited}
        onChange={(event) => setEdited(event.target.value)}
        onKeyDown={onKeys(() => setEdited(null))}
      />
      <button type="button" className="quiet" onClick={() => setEdited(null)}>
        Cancel
      </button>
      <button type="submit" className="primary">
        Save
      </button>
    </form>
  );
}

function AnswerPart({ part, chat }: { part: Part; chat: UseChatHelpers<Message> }) {
  if (isStaticToolUIPart(part)) return <ToolCall part={part} chat={chat} />;
  switch (part.type) {
    case "text":
      return (
        <div className="markdown">
          <Markdown remarkPlugins={[remarkGfm]} components={ELEMENTS}>
            {part.text}
          </Markdown>
        </div>
      );
    case "reasoning":
      return (
        <details className="hint">
          <summary>Reasoning</summary>
          {part.text}
        </details>
      );
    case "file":
      return <File file={part} />;
    case "source-url":
      return (
        <a className="chip" href={defaultUrlTransform(part.url)} {...OUTSIDE}>
          {part.title || part.url}
        </a>
      );
    case "data-steering":
      return <Bubble parts={part.data.parts} />;
    default:
      return null;
  }
}

type AnswerProps = { message: Message; chat: UseChatHelpers<Message>; onRegenerate?: () => void };

export function Answer({ message, chat, onRegenerate }: AnswerProps) {
  return (
    <article className="assistant" aria-label="Assistant">
      {message.parts.map((part, index) => (
        // biome-ignore lint/suspicious/noArrayIndexKey: parts have no ids, and keep their order
        <AnswerPart key={index} part={part} chat={chat} />
      ))}
      {onRegenerate && (
        <button type="button" className="quiet" onClick={() => onRegenerate()}>
          Regenerate
        </button>
      )}
    </article>
  );
}
