import json

import anyio
import httpx
import pytest

from openagents import Agent, Attachment, Reply, ToolCall, Usage, tool
from openagents.server import create_app
from openagents.testing import call, scripted
from tests.server.helpers import chat, client, events, listening

pytestmark = pytest.mark.anyio

URL = "/v1/chat/completions"


def said(request):
    return [(message.role, message.text) for message in request.messages]


def content(response):
    if response.headers["content-type"] == "application/json":
        [choice] = response.json()["choices"]
        return choice["message"]["content"], choice["finish_reason"]
    assert response.text.endswith("data: [DONE]\n\n")
    choices = [choice for _, chunk in events(response) for choice in chunk["choices"]]
    assert choices[0]["delta"]["role"] == "assistant"
    return "".join(choice["delta"].get("content", "") for choice in choices), choices[-1]["finish_reason"]


async def test_agents_are_models():
    http = client(id="team/support")
    assert [model["id"] for model in (await http.get("/v1/models")).json()["data"]] == ["team/support"]
    assert (await http.get("/v1/models/team/support")).json()["id"] == "team/support"
    missing = await http.post(URL, json=chat("Hi"))
    assert missing.status_code == 404 and "team/support" in missing.json()["error"]["message"]


async def test_the_clients_messages_are_the_whole_history():
    llm = scripted(Reply("one", usage=Usage(7, 2)), "two")
    http = client(llm, instructions="Be kind.")
    earlier = [{"role": "developer", "content": "Be brief."}, "Hi", {"role": "assistant", "content": None}]
    earlier += [{"role": "tool", "content": "42", "tool_call_id": "a"}, {"role": "assistant", "content": "Hello"}]
    first = await http.post(URL, json=chat(*earlier, "More", temperature=2, tools=[], user="u"))
    await http.post(URL, json=chat("Fresh"))
    assert first.json()["usage"] == {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9}
    system = ("system", "Be kind.\n\nBe brief.")
    assert said(llm.requests[0]) == [system, ("user", "Hi"), ("assistant", "Hello"), ("user", "More")]
    assert said(llm.requests[1]) == [("system", "Be kind."), ("user", "Fresh")]


async def test_a_named_session_does_not_see_its_history_twice():
    llm = scripted("one", "two")
    http, headers = client(llm), {"X-Session-Id": "用户/7".encode()}
    await http.post(URL, json=chat("A"), headers=headers)
    await http.post(URL, json=chat("A", {"role": "assistant", "content": "one"}, "B"), headers=headers)
    assert said(llm.requests[1]) == [("user", "A"), ("assistant", "one"), ("user", "B")]
    assert (await http.get("/v1/sessions/用户/7")).json()["turns"] == 2


async def test_images_and_files_reach_the_model():
    llm = scripted("seen")
    parts = [
        {"type": "text", "text": "Look"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}},
    ]
    parts += [{"type": "file", "file": {"file_data": "data:application/pdf;base64,aGk=", "filename": "a.pdf"}}]
    await client(llm).post(URL, json=chat({"role": "user", "content": parts}))
    expected = [Attachment("image/png", "aGk="), Attachment("application/pdf", "aGk=", name="a.pdf")]
    assert [*llm.requests[0].messages[-1].attachments] == expected


async def test_a_stream_keeps_text_whole_and_hides_the_agents_own_calls():
    answer = "4\n\ndata: [DONE]\u2028好\ud83d"
    llm = scripted(Reply("Let me see.", [ToolCall("calc", {"expression": "2+2"})]), Reply(answer, usage=Usage(3, 1)))
    body = chat("2+2?", stream=True, stream_options={"include_usage": True})
    response = await client(llm, tools=["calc"]).post(URL, json=body)
    assert content(response) == (f"Let me see.\n\n{answer}", "stop")
    assert "tool_calls" not in response.text and events(response)[-1][1]["usage"]["total_tokens"] == 4


async def test_text_reaches_the_client_while_the_model_is_still_writing():
    heard = anyio.Event()

    async def model(request):
        request.on_delta("text", "Hel")
        await heard.wait()
        request.on_delta("text", "lo")
        return "Hello"

    pieces = []
    with anyio.fail_after(20):
        async with listening(create_app(Agent(llm=model))) as port, httpx.AsyncClient(verify=False) as http:
            url = f"http://127.0.0.1:{port}{URL}"
            async with http.stream("POST", url, json=chat("Hi", stream=True)) as response:
                async for line in response.aiter_lines():
                    if line.startswith("data: {") and (
                        text := json.loads(line[6:])["choices"][0]["delta"].get("content")
                    ):
                        pieces.append(text)
                        heard.set()
    assert pieces == ["Hel", "lo"]


@pytest.mark.parametrize("stream", [False, True])
async def test_typed_and_cut_short_answers(stream):
    http = client(scripted('```json\n{"n": 1}\n```', Reply("Once upon", finish_reason="length")))
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object", "required": ["n"]}}}
    typed, _ = content(await http.post(URL, json=chat("N?", stream=stream, response_format=schema)))
    assert json.loads(typed) == {"n": 1}
    assert content(await http.post(URL, json=chat("Tell", stream=stream))) == ("Once upon", "length")


async def test_a_key_without_a_session_still_runs_once():
    llm = scripted("only once")
    http, headers = client(llm), {"Idempotency-Key": "k1"}
    for stream in (False, False, True):
        assert content(await http.post(URL, json=chat("yes", stream=stream), headers=headers))[0] == "only once"
    for changed in (chat("no"), chat("Earlier", "yes"), chat("no", stream=True)):
        assert (await http.post(URL, json=changed, headers=headers)).status_code == 409
    assert len(llm.requests) == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_a_pause_is_an_error_that_says_how_to_go_on(stream):
    paid = []
    http = client(scripted(call("pay"), "Paid."), tools=[tool(lambda: paid.append(1), name="pay", approval=True)])
    response = await http.post(URL, json=chat("Pay", stream=stream))
    error = (events(response)[-1][1] if stream else response.json())["error"]
    assert (response.status_code, error["type"], paid) == (200 if stream else 409, "ApprovalRequired", [])
    decisions = {error["calls"][0]["id"]: True}
    resumed = await http.post(f"/v1/sessions/{error['session_id']}/resume", json={"decisions": decisions})
    assert (resumed.json()["output"], paid) == ("Paid.", [1])


async def test_bad_requests_say_where():
    http = client()
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///a.png"}}]}
    for body, place in [
        (chat(), "messages"),
        (chat(*["Hi"] * 10_001), "at most 10000"),
        (chat("Hi", {"role": "assistant", "content": "Hello"}), "the last one"),
        (chat({"role": "user", "content": [{"type": "input_audio"}]}), "messages.0.content.0"),
        (chat(image), "data: URL"),
        (chat("Hi", n=2), "n:"),
    ]:
        response = await http.post(URL, json=body)
        assert response.status_code == 400 and place in response.json()["error"]["message"]
