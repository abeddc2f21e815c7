// One streamed turn from Node.js: npm install && npm run generate && node turn.js "Hello"
import { randomUUID } from "node:crypto";
import { createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { TurnService } from "./gen/turngate/v1/turn_service_pb.js";

const { TURNGATE_ADDRESS, TURNGATE_API_KEY } = process.env;
const turns = createClient(TurnService, createGrpcTransport({ baseUrl: `http://${TURNGATE_ADDRESS}` }));
const auth = { headers: { authorization: `Bearer ${TURNGATE_API_KEY}` } };

const { session } = await turns.createSession({ requestId: randomUUID() }, auth);
const input = [{ kind: { case: "text", value: process.argv[2] } }];
const { turn, afterSequence } = await turns.startTurn({ sessionId: session.id, requestId: randomUUID(), input }, auth);

for await (const { events } of turns.watchEvents({ sessionId: session.id, turnId: turn.id, afterSequence }, auth)) {
  for (const { kind } of events) {
    if (kind.case === "textDelta") process.stdout.write(kind.value.text);
    if (kind.case === "outputDiscarded") process.stdout.write("\n[the text above is void]\n");
  }
}
process.stdout.write("\n");
