"""Whose server a provider is."""

import re
from functools import lru_cache
from urllib.parse import urlsplit

from ..contracts.config import Dialect, ProviderConfig

# Each domain also stands for its subdomains, which vendors use for regions and customers.
_DOMAINS: dict[Dialect, str] = {
    "openai": r"api\.openai\.com",
    "azure": r"(openai|services\.ai|cognitiveservices|inference\.ai)\.azure\.(com|us|cn)",
    "deepseek": r"api\.deepseek\.com",
    "gemini": r"generativelanguage\.googleapis\.com",
    "groq": r"api\.groq\.com",
    "mistral": r"mistral\.ai",
    "openrouter": r"openrouter\.ai",
    "xai": r"api\.x\.ai|api\.grok\.com",
}
_OLLAMA_PORT = 11434


def dialect_of(config: ProviderConfig) -> Dialect:
    return config.dialect or dialect_at(config.base_url)


@lru_cache
def dialect_at(url: str) -> Dialect:
    host = urlsplit(url).hostname or ""
    for dialect, domain in _DOMAINS.items():
        if re.fullmatch(rf"(.+\.)?({domain})", host):
            return dialect
    return "ollama" if urlsplit(url).netloc.endswith(f":{_OLLAMA_PORT}") else "generic"
