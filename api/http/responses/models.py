"""The routes under /v1/models: the account's models, and its stored agents."""

from ....contracts import pb
from ....contracts.errors import NotFound
from ..bodies import Json
from ..exchange import Exchange, Handler


def _model(name: str, owner: str, created: int = 0) -> Json:
    return {"id": name, "object": "model", "created": created, "owned_by": owner}


async def _all(exchange: Exchange) -> dict[str, Json]:
    models = (await exchange.call(pb.ListModelsRequest())).models
    found = {model.name: _model(model.name, "system") for model in models}
    request = pb.ListAgentsRequest(page_size=500)
    while True:
        page = await exchange.call(request)
        for stored in page.stored_agents:
            found.setdefault(
                stored.name,
                _model(stored.name, exchange.caller.account_id, stored.create_time.seconds),
            )
        if not page.next_page_token:
            return found
        request.page_token = page.next_page_token


async def list_models(exchange: Exchange) -> Json:
    return {"object": "list", "data": list((await _all(exchange)).values())}


async def retrieve(exchange: Exchange) -> Json:
    if model := (await _all(exchange)).get(name := exchange.path("model")):
        return model
    raise NotFound("model", name)


ROUTES: dict[tuple[str, str], Handler] = {
    ("GET", "/v1/models"): list_models,
    ("GET", "/v1/models/{model:.+}"): retrieve,
}
