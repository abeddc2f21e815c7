import { convertFileListToFileUIParts, type FileUIPart } from "ai";
import { type KeyboardEvent, useEffect, useRef, useState } from "react";
import { messageOf } from "./api";

export type Draft = { text: string; files: FileUIPart[] };
type Props = { onSend: (draft: Draft) => Promise<void>; onStop?: () => void };

/** Enter sends, Shift-Enter makes a new line, and Escape does what is given. */
export function onKeys(onEscape?: () => void) {
  return (event: KeyboardEvent<HTMLTextAreaElement>) => {
    if (event.nativeEvent.isComposing) return;
    if (event.key === "Escape") onEscape?.();
    if (event.key === "Enter" && !event.shiftKey) {
      event.preventDefault();
      event.currentTarget.form?.requestSubmit();
    }
  };
}

export function Composer({ onSend, onStop }: Props) {
  const [text, setText] = useState("");
  const [files, setFiles] = useState<FileUIPart[]>([]);
  const [problem, setProblem] = useState("");
  const box = useRef<HTMLTextAreaElement>(null);
  const picker = useRef<HTMLInputElement>(null);
  const isEmpty = !text.trim() && !files.length;
  useEffect(() => box.current?.focus(), []);

  async function attach(input: HTMLInputElement) {
    const added = await convertFileListToFileUIParts(input.files ?? undefined);
    setFiles((chosen) => [...chosen, ...added]);
    input.value = "";
    box.current?.focus();
  }

  async function send() {
    if (isEmpty || onStop) return;
    await onSend({ text, files });
    setText("");
    setFiles([]);
    setProblem("");
  }

  return (
    <form
      className="composer"
      onSubmit={(event) => {
        event.preventDefault();
        send().catch((error) => setProblem(messageOf(error)));
      }}
    >
      {problem && (
        <p role="alert" className="error">
          {problem}
        </p>
      )}
      {files.map((file) => (
        <button
          key={`${file.filename} ${file.url.length}`}
          type="button"
          className="chip"
          aria-label={`Remove ${file.filename}`}
          onClick={() => setFiles(files.filter((other) => other !== file))}
        >
          {file.filename} ×
        </button>
      ))}
      <div className="row">
        <input
          ref={picker}
          type="file"
          multiple
          hidden
          onChange={(event) => attach(event.target)}
        />
        <button type="button" className="quiet" onClick={() => picker.current?.click()}>
          Attach
        </button>
        <textarea
          ref={box}
          rows={1}
          aria-label="Message"
          placeholder="Write a message"
          value={text}
          onChange={(event) => setText(event.target.value)}
          onKeyDown={onKeys(onStop)}
        />
        {onStop ? (
          <button key="stop" type="button" onClick={onStop}>
            Stop
          </button>
        ) : (
          <button key="send" type="submit" className="primary" disabled={isEmpty}>
            Send
          </button>
        )}
      </div>
    </form>
  );
}
