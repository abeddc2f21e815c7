"""Chat templates."""

API = "openai-completions"
PLAIN = """{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
WITH_TOOLS = """{% if tools %}<|tools|>{{ tools | tojson }}{% endif %}
{% for message in messages %}
<|{{ message.role }}|>{% generation %}{{ message.content }}{% endgeneration %}
{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{{ eos_token }}
{% endfor %}
<|assistant|>{% if enable_thinking is not false %}<think>{% endif %}"""
STRICT = """{{ bos_token }}{% for message in messages %}
{% if (message.role == "user") != (loop.index is odd) %}{{ raise_exception("Alternate!") }}{% endif %}
{{ message.role | capitalize }}: {{ message.content }}
{% endfor %}Assistant:"""
