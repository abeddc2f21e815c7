"""A script that stands in for a model, so that the chat runs without a key."""

from turngate.testing import Call, Reply

FORECAST = """Tomorrow in **Lisbon** starts wet and ends well.

| When | Weather | Good for |
|---|---|---|
| Morning | 14 °C, rain | The tile museum |
| Afternoon | 19 °C, clearing | A walk along the river |

Take a light coat. Shall I book a table for the evening?"""
HELP = """This model is **simulated**, so it knows only a few things. Ask it:

1. about the *weather*, to see a tool call
2. to *book* a table, to see an approval
3. to *plan* a trip, to see it ask you back

Or reload the page while it writes, and watch the answer go on from where it was."""


def simulated(request):
    last = request.last
    if request.instructions.startswith("Write a title"):
        return " ".join(last.text.split()[:6])
    if last.role == "tool":
        return Reply(after_tool(request), delay=0.04)
    if "weather" in last.text.lower():
        return Reply(
            "", [Call("forecast", {"city": "Lisbon"})], "The forecast tool will know.", delay=0.04
        )
    if "book" in last.text.lower():
        table = {"restaurant": "the market hall", "people": 2, "time": "20:00"}
        return Reply("I can book that for you.", [Call("book_table", table)], delay=0.04)
    if "plan" in last.text.lower():
        question = {"question": "What do you like best?", "choices": ["Food", "Museums", "The sea"]}
        return Reply("", [Call("ask_user", question)])
    has_file = last.images or last.pdfs or "[End of the file]" in last.text
    return Reply("I have your file. A real model would read it." if has_file else HELP, delay=0.04)


def after_tool(request):
    [call], result = [m for m in request.messages if m.calls][-1].calls, request.last.text
    if call.name == "forecast":
        return FORECAST
    if call.name == "ask_user":
        return f"{result} it is. Two days in Lisbon would suit you."
    return "All right, I have not booked anything." if "denied" in result else result
