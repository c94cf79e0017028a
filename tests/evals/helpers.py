from openagents import Agent, Reply, Usage


def exact(output, expected):
    return output == expected


class Model:
    """Answers with a function of the last message, and keeps the requests."""

    def __init__(self, answer=str.upper):
        self.answer, self.requests = answer, []

    async def complete(self, request):
        self.requests.append(request)
        answer = self.answer(request.messages[-1].text)
        return answer if isinstance(answer, Reply) else Reply(answer, usage=Usage(10, 2))


def answering(answer=str.upper, **fields):
    return Agent(llm=Model(answer), **fields)


def cases_of(*words):
    return [{"id": word, "input": word, "expected": word.upper()} for word in words]
