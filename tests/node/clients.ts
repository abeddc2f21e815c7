// Unchanged clients of the Responses API. Each asks for the weather, and prints its structured answer.

import { createOpenAI } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import OpenAI from "openai";
import { zodResponsesFunction, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";

const [baseURL, apiKey] = process.argv.slice(2);
const Place = z.object({ city: z.string() });
const Report = z.object({ weather: z.string() });
const prompt = "Weather in Oslo?";

async function withOpenAI(isStreamed: boolean) {
  const { responses } = new OpenAI({ baseURL, apiKey, maxRetries: 0 });
  const settings = {
    model: "sim",
    tools: [zodResponsesFunction({ name: "weather", parameters: Place })],
    text: { format: zodTextFormat(Report, "report") },
  };
  type More = { input: string | OpenAI.Responses.ResponseInput; previous_response_id?: string };
  const ask = (more: More) =>
    isStreamed
      ? responses.stream({ ...settings, ...more }).finalResponse()
      : responses.parse({ ...settings, ...more });
  const first = await ask({ input: prompt });
  const input = first.output
    .filter((item) => item.type === "function_call")
    .map((call) => ({
      type: "function_call_output" as const,
      call_id: call.call_id,
      output: `cold in ${Place.parse(call.parsed_arguments).city}`,
    }));
  return (await ask({ input, previous_response_id: first.id })).output_parsed;
}

async function withVercel(isStreamed: boolean) {
  const settings = {
    model: createOpenAI({ baseURL, apiKey })("sim"),
    prompt,
    maxRetries: 0,
    tools: { weather: tool({ inputSchema: Place, execute: ({ city }) => `cold in ${city}` }) },
    output: Output.object({ schema: Report }),
    stopWhen: stepCountIs(3),
  };
  return isStreamed ? await streamText(settings).output : (await generateText(settings)).output;
}

const answers = [];
for (const client of [withOpenAI, withVercel]) {
  for (const isStreamed of [false, true]) answers.push(await client(isStreamed));
}
console.log(JSON.stringify(answers));
