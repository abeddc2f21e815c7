"""The Vercel AI SDK's UI message stream, for chats in a browser."""
