import { useCallback, useEffect, useState } from "react";
import { backend, Conversation, messageOf, type Page, type Summary } from "./api";
import { Chat } from "./Chat";
import { Composer, type Draft } from "./Composer";

const SUGGESTIONS = ["What is the weather in Lisbon?", "Book a table for two", "Plan a short trip"];

type Opened = { conversation: Conversation; page: Page; first?: Draft };

export function App() {
  const [id, setId] = useState(location.hash.slice(1));
  const [opened, setOpened] = useState<Opened>();
  const [chats, setChats] = useState<Summary[]>([]);
  const [error, setError] = useState("");
  const [isListShown, showList] = useState(false);

  const fail = useCallback((cause: unknown) => setError(messageOf(cause)), []);
  const refresh = useCallback(() => {
    backend<Summary[]>("GET", "/chats").then(setChats, fail);
  }, [fail]);

  useEffect(() => {
    const follow = () => setId(location.hash.slice(1));
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);

  const isOpen = opened?.conversation.id === id;
  useEffect(() => {
    setError("");
    showList(false);
    refresh();
    if (isOpen) return;
    setOpened(undefined);
    if (!id) return;
    let isWanted = true;
    const conversation = new Conversation(id);
    conversation.load().then((page) => isWanted && setOpened({ conversation, page }), fail);
    return () => {
      isWanted = false;
    };
  }, [id, isOpen, refresh, fail]);

  async function begin(first: Draft) {
    const made = await backend<Summary>("POST", "/chats");
    const page = { messages: [], before: null, activeTurnId: null, error: null };
    setOpened({ conversation: new Conversation(made.id), page, first });
    setId(made.id);
    location.hash = made.id;
  }

  async function remove(chat: Summary) {
    if (!confirm(`Delete “${chat.title || "Untitled"}”?`)) return;
    await backend("DELETE", `/chats/${chat.id}`);
    if (chat.id === id) location.hash = "";
    refresh();
  }

  return (
    <div className="app">
      <header>
        <button
          type="button"
          className="quiet menu"
          aria-expanded={isListShown}
          onClick={() => showList(!isListShown)}
        >
          Chats
        </button>
        <h1>Turngate</h1>
        <button type="button" onClick={() => location.assign("#")}>
          New chat
        </button>
      </header>
      <nav aria-label="Conversations" className={isListShown ? "shown" : ""}>
        <ul>
          {chats.map((chat) => (
            <li key={chat.id}>
              <a
                href={`#${chat.id}`}
                aria-current={chat.id === id ? "page" : undefined}
                onClick={() => showList(false)}
              >
                {chat.isBranch && <span title="Edited or regenerated">↳ </span>}
                {chat.title || "Untitled"}
              </a>
              <button
                type="button"
                className="quiet"
                aria-label={`Delete ${chat.title || "Untitled"}`}
                onClick={() => remove(chat).catch(fail)}
              >
                ×
              </button>
            </li>
          ))}
        </ul>
        {!chats.length && <p className="hint">Your conversations will be here.</p>}
      </nav>
      <main>
        {error && (
          <p role="alert" className="error">
            {error}
          </p>
        )}
        {isOpen && <Chat key={id} {...opened} onChange={refresh} />}
        {!id && (
          <>
            <section className="welcome">
              <h2>Where would you like to go?</h2>
              {SUGGESTIONS.map((text) => (
                <button
                  key={text}
                  type="button"
                  onClick={() => begin({ text, files: [] }).catch(fail)}
                >
                  {text}
                </button>
              ))}
            </section>
            <Composer onSend={begin} />
          </>
        )}
      </main>
    </div>
  );
}
