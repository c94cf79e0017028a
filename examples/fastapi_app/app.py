"""An agent inside a FastAPI app that has a login of its own. Each user sees only their own sessions.

pip install ".[serve]" fastapi
PASSWORDS='{"ada": "choose one"}' hypercorn examples/fastapi_app/app.py:app
curl -c jar http://127.0.0.1:8000/login --json '{"name": "ada", "password": "choose one"}'
curl -b jar http://127.0.0.1:8000/agents/v1/runs --json '{"input_text": "/tool whoami"}'
"""

import json
import os
import secrets
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel

from openagents import Agent, Context
from openagents.server import create_app

PASSWORDS = json.loads(os.environ["PASSWORDS"])  # a real app keeps hashes in its database
signed_in: dict[str, str] = {}


def whoami(context: Context) -> str:
    """Give the name of the user."""
    return context.metadata["user"]


def authenticate(request: Request) -> dict[str, str] | None:
    name = signed_in.get(request.cookies.get("login", ""))
    return {"user": name} if name else None


agent = Agent(llm="mock", tools=[whoami])
agents = create_app(agent, authenticate=authenticate)


@asynccontextmanager
async def lifespan(app: FastAPI):
    # A mounted app gets no lifespan unless it is given one. Under it, started runs are recovered.
    async with agent, agents.router.lifespan_context(agents):
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/agents", agents)


class Login(BaseModel):
    name: str
    password: str


@app.post("/login")
def login(given: Login, response: Response) -> None:
    expected = PASSWORDS.get(given.name)
    if not (expected and secrets.compare_digest(expected.encode(), given.password.encode())):
        raise HTTPException(401, "The name or the password is wrong.")
    token = secrets.token_urlsafe()
    signed_in[token] = given.name
    response.set_cookie("login", token, httponly=True, samesite="lax")
