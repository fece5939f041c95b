"""The `ModelRequest` of a call whose messages are known but whose HTTP request is not."""

from collections.abc import Mapping

from msgspec import Struct

from llmguard.providers.base import ToolChoice, compute_fingerprint
from llmguard.records import Prompt

_PYDANTIC_AI_OUTPUT_TOOL_PREFIX = "final_result"


class MessageRequest(Struct, frozen=True):
    """A request that was reported after the call. Set `prompt.partial` if the report may omit some of the input."""

    model: str | None = None
    prompt: Prompt = Prompt()
    schema: bytes | None = None
    expects_json: bool = False
    tools: Mapping[str, bytes | None] = {}
    has_hidden_tools: bool = False  # Set it if the report does not list the tools.
    tool_choice: ToolChoice = ToolChoice()
    stream: bool = False
    secrets: tuple[str, ...] = ()
    temperature: float | None = None
    max_output_tokens: int | None = None
    tool_definitions: str = ""
    previous_response_id: str | None = None

    @property
    def background(self) -> bool:
        return False

    @property
    def readable(self) -> bool:
        return True

    @property
    def system(self) -> str:
        return self.prompt.system

    @property
    def has_tool_results(self) -> bool:
        return any(message.role == "tool" for message in self.prompt.messages)

    @property
    def fingerprint(self) -> str | None:
        return compute_fingerprint((self.system.encode(errors="replace"), self._encode_tools(), self.schema))

    @property
    def searchable_text(self) -> str:
        texts = [message.text for message in self.prompt.messages]
        texts += [call.arguments for message in self.prompt.messages for call in message.tool_calls]
        return "\n".join([*texts, (self._encode_tools() + (self.schema or b"")).decode(errors="replace")])

    @property
    def size(self) -> int:
        """The approximate size in bytes, for `CompletedCall.request_size`."""
        schema_size = sum(len(schema or b"") for schema in (self.schema, *self.tools.values()))
        return schema_size + sum(len(message.text) for message in self.prompt.messages)

    def is_output_tool(self, name: str) -> bool:
        return is_output_tool(name, self.tools, self.tool_choice)

    def _encode_tools(self) -> bytes:
        return b"".join(b"%s\n%s\n" % (name.encode(errors="replace"), spec or b"") for name, spec in self.tools.items())


def is_output_tool(name: str, tools: Mapping[str, bytes | None], tool_choice: ToolChoice) -> bool:
    """Implement `ModelRequest.is_output_tool`: the tool is Pydantic AI's, or the only one that the model may call."""
    if name not in tools:
        return False
    is_forced = tool_choice.is_required and (tool_choice.allowed_names or tuple(tools)) == (name,)
    return is_forced or name.startswith(_PYDANTIC_AI_OUTPUT_TOOL_PREFIX)
