"""What each thing that a reply reports means for its price. Whatever is not here makes the cost a lower bound.

A test holds these tables to the types of the providers' SDKs.
"""

from typing import NamedTuple


class Unit(NamedTuple):
    """A count with a rate of its own. The name is that of `genai-prices`, where it has one."""

    name: str


class Tier(NamedTuple):
    """A value that chooses among a model's prices."""

    name: str


class Unpriced(NamedTuple):
    """It is billed, and the reply does not say how much."""

    what: str


class Measure(NamedTuple):
    """What some models are priced by in place of tokens."""

    rate: str
    """Its name in the user's `prices`."""
    per: int
    """How many of it that rate is for."""
    listed: tuple[str, ...] = ()
    """The units that it counts as in `genai-prices`."""


MEASURES = {
    "images": Measure("per_image", 1),
    "characters": Measure("per_million_characters", 1_000_000, ("input_characters",)),
    "seconds": Measure("per_minute", 60, ("audio_seconds", "input_audio_seconds")),
    "searches": Measure("per_search", 1, ("rerank_searches",)),
    "moderations": Measure("per_moderation", 1),
}
"""By their names in a record's `usage`."""

COUNTED = "counted"
"""It is a count of the record's `tokens`, or a part of one at the same rate."""
FREE = "free"
APART = "apart"
"""It has code of its own, with all below it."""

Rule = Unit | Tier | Unpriced | str

WEB_SEARCHES, FILE_SEARCHES = Unit("web_searches"), Unit("storage_searches")
CACHE_1H, CACHE_12H = Unit("cache_write_1h_tokens"), Unit("cache_write_12h_tokens")
AUDIO_IN, IMAGE_IN, VIDEO_IN = (Unit(f"input_{kind}_tokens") for kind in ("audio", "image", "video"))
AUDIO_OUT, IMAGE_OUT, VIDEO_OUT = (Unit(f"output_{kind}_tokens") for kind in ("audio", "image", "video"))
CACHED_AUDIO, CACHED_IMAGE, CACHED_VIDEO = (Unit(f"cache_{kind}_read_tokens") for kind in ("audio", "image", "video"))
SERVICE_TIER, SPEED, REGION = Tier("service_tier"), Tier("speed"), Tier("region")
SECONDS, SEARCHES = Unit("seconds"), Unit("searches")
"""These are measures where the dialect says so. Beside the tokens of any other API they have no rate."""
CONTAINER = Unpriced("the time of a code container")
IMAGES = Unpriced("image generation")

UNIT_WORDS = {
    WEB_SEARCHES.name: "web search",
    FILE_SEARCHES.name: "file search",
    CACHE_1H.name: "the rate of 1-hour cache writes",
    CACHE_12H.name: "the rate of 12-hour cache writes",
    AUDIO_IN.name: "the rate of audio input",
    CACHED_AUDIO.name: "the rate of audio input",
    AUDIO_OUT.name: "the rate of audio output",
    IMAGE_OUT.name: "the rate of image output",
    VIDEO_OUT.name: "the rate of video output",
    SECONDS.name: "the rate of seconds of audio",
    SEARCHES.name: "the rate of search units",
}
"""For a unit that has no rate. Images and video in a prompt cost as text does, unless a list says otherwise."""


def _all(rule: Rule, names: str, prefix: str = "") -> dict[str, Rule]:
    return {prefix + name: rule for name in names.split()}


def _modalities(key: str, audio: Rule, image: Rule, video: Rule) -> dict[str, Rule]:
    """Gemini's, by name and by number. Its Interactions have the names in lower case."""
    groups = {"MODALITY_UNSPECIFIED TEXT DOCUMENT 1 5": COUNTED, "IMAGE 2": image, "VIDEO 3": video, "AUDIO 4": audio}
    groups = {names.lower() if key.islower() else names: rule for names, rule in groups.items()}
    return {f"{key}.{name}": rule for names, rule in groups.items() for name in names.split()}


def _details(input: str, output: str) -> dict[str, Rule]:
    return {
        **_all(COUNTED, "cached_tokens cache_write_tokens text_tokens", f"{input}."),
        **_all(COUNTED, "cache_creation_input_tokens cache_creation_tokens", f"{input}."),
        f"{input}.cache_write_tokens_details.ttl_30m_tokens": COUNTED,
        f"{input}.cache_write_tokens_details.ttl_12h_tokens": CACHE_12H,
        f"{input}.cache_creation_token_details.ephemeral_5m_input_tokens": COUNTED,
        f"{input}.cache_creation_token_details.ephemeral_1h_input_tokens": CACHE_1H,
        f"{input}.web_search_requests": WEB_SEARCHES,
        f"{input}.audio_tokens": AUDIO_IN,
        f"{input}.image_tokens": IMAGE_IN,
        f"{input}.video_tokens": VIDEO_IN,
        **_all(COUNTED, "reasoning_tokens thinking_tokens text_tokens", f"{output}."),
        **_all(COUNTED, "accepted_prediction_tokens rejected_prediction_tokens", f"{output}."),
        f"{output}.audio_tokens": AUDIO_OUT,
        f"{output}.image_tokens": IMAGE_OUT,
    }


USAGE: dict[str, Rule] = {
    # OpenAI's, and Anthropic's.
    **_all(COUNTED, "prompt_tokens completion_tokens input_tokens output_tokens total_tokens"),
    **_details("prompt_tokens_details", "completion_tokens_details"),
    **_details("input_tokens_details", "output_tokens_details"),
    **_all(COUNTED, "cache_read_input_tokens cache_creation_input_tokens cache_creation.ephemeral_5m_input_tokens"),
    "cache_creation.ephemeral_1h_input_tokens": CACHE_1H,
    "server_tool_use.web_search_requests": WEB_SEARCHES,
    **_all(FREE, "web_fetch_requests tool_search_requests", "server_tool_use."),
    "service_tier": SERVICE_TIER,
    "speed": SPEED,
    "inference_geo": REGION,
    "iterations": APART,
    "fallback_credit.status.type": Tier("fallback_credit"),
    **_all(FREE, "reason remove_to_redeem", "fallback_credit.status."),
    # Realtime's, and that of transcriptions.
    **_details("input_token_details", "output_token_details"),
    "input_token_details.cached_tokens_details.text_tokens": COUNTED,
    "input_token_details.cached_tokens_details.audio_tokens": CACHED_AUDIO,
    "input_token_details.cached_tokens_details.image_tokens": CACHED_IMAGE,
    "type": FREE,
    **_all(SECONDS, "seconds prompt_audio_seconds"),
    # Gemini's.
    **_all(COUNTED, "promptTokenCount candidatesTokenCount responseTokenCount totalTokenCount"),
    **_all(COUNTED, "cachedContentTokenCount thoughtsTokenCount toolUsePromptTokenCount"),
    **_modalities("promptTokensDetails", AUDIO_IN, IMAGE_IN, VIDEO_IN),
    **_modalities("toolUsePromptTokensDetails", AUDIO_IN, IMAGE_IN, VIDEO_IN),
    **_modalities("cacheTokensDetails", CACHED_AUDIO, CACHED_IMAGE, CACHED_VIDEO),
    **_modalities("candidatesTokensDetails", AUDIO_OUT, IMAGE_OUT, VIDEO_OUT),
    **_modalities("responseTokensDetails", AUDIO_OUT, IMAGE_OUT, VIDEO_OUT),
    **_all(SERVICE_TIER, "trafficType serviceTier extra_properties.google.traffic_type"),
    # That of Gemini's Interactions.
    **_all(COUNTED, "input_tokens output_tokens cached_tokens thought_tokens tool_use_tokens", "total_"),
    "initial_input_tokens": COUNTED,
    **_modalities("input_tokens_by_modality", AUDIO_IN, IMAGE_IN, VIDEO_IN),
    **_modalities("tool_use_tokens_by_modality", AUDIO_IN, IMAGE_IN, VIDEO_IN),
    **_modalities("cached_tokens_by_modality", CACHED_AUDIO, CACHED_IMAGE, CACHED_VIDEO),
    **_modalities("output_tokens_by_modality", AUDIO_OUT, IMAGE_OUT, VIDEO_OUT),
    "grounding_tool_count.google_search": WEB_SEARCHES,
    "grounding_tool_count.google_maps": Unpriced("grounding in Google Maps"),
    "grounding_tool_count.retrieval": Unpriced("grounding in your data"),
    **_all(Unpriced("the time of a live session"), "audio_seconds audio_video_seconds standby_seconds", "total_"),
    # Cohere's. Its embeddings and rankings have only the billed units.
    **_all(COUNTED, "input_tokens output_tokens", "billed_units."),
    **_all(FREE, "input_tokens output_tokens reasoning_tokens", "tokens."),
    **_all(SEARCHES, "search_units billed_units.search_units"),
    "text_tokens": COUNTED,
    **_all(Unpriced("the images"), "images image_tokens"),
    **_all(Unpriced("the pages"), "pages"),
    **_all(Unpriced("classifications"), "classifications billed_units.classifications"),
    # Bedrock's.
    **_all(COUNTED, "inputTokens outputTokens totalTokens cacheReadInputTokens cacheWriteInputTokens cacheDetails.5m"),
    **_all(COUNTED, "inputTokenCount outputTokenCount cacheReadInputTokenCount cacheWriteInputTokenCount"),
    "cacheDetails.1h": CACHE_1H,
    **_all(FREE, "invocationLatency firstByteLatency"),
    # Other servers'.
    **_all(COUNTED, "cached_tokens num_cached_tokens prompt_cache_hit_tokens prompt_cache_miss_tokens"),
    **_all(COUNTED, "reasoning_tokens prompt_token_details.cached_tokens completion_token_details.reasoning_tokens"),
    **_all(FREE, "input_tokens output_tokens", "context_details."),
    **_all(FREE, "queue_time prompt_time completion_time total_time time_to_first_token_ms time_per_output_token_ms"),
    **_all(FREE, "tokens_per_second prompt_tokens_per_second draft_tokens draft_tokens_acceptance request_count"),
    **_all(FREE, "tool_calls_requested tool_calls_executed", "server_tool_use_details."),
    "server_tool_use_details.web_search_requests": WEB_SEARCHES,
    **_all(Unpriced("the fee for a search"), "search_context_size num_search_queries num_sources_used"),
    "num_server_side_tools_used": Unpriced("the provider's tools"),
    **_all(APART, "cost cost_details cost_in_usd_ticks is_byok market_cost"),
}
"""By the path inside a reply's usage. An entry of a list stands under its `modality`, `ttl` or `type`."""

BESIDE_USAGE: dict[str, Rule] = {
    **_all(SERVICE_TIER, "service_tier serviceTier.type"),
    "performanceConfig.latency": SPEED,
    "tool_usage.web_search.num_requests": WEB_SEARCHES,
    "tool_usage.image_gen": APART,
    "svg_usage": Unpriced("the model that wrote the SVG"),
    "trace.guardrail": Unpriced("a guardrail"),
    "trace.promptRouter": Unpriced("a prompt router"),
}
"""By the path inside a reply."""

TOOL_CALLS: dict[str, Rule] = {
    # The items of a Response, by type.
    "web_search_call": WEB_SEARCHES,
    "file_search_call": FILE_SEARCHES,
    "image_generation_call": IMAGES,
    "code_interpreter_call": CONTAINER,
    "shell_call": CONTAINER,
    **_all(FREE, "function_call custom_tool_call computer_call local_shell_call apply_patch_call mcp_call"),
    **_all(FREE, "tool_search_call clock_call"),
    **_all(Unpriced("a video tool"), "video_metadata_call video_read_call"),
    # Anthropic's server tools, by name.
    "web_search": WEB_SEARCHES,
    "advisor": Unpriced("the advisor's tokens"),
    **_all(CONTAINER, "code_execution bash_code_execution text_editor_code_execution"),
    **_all(FREE, "web_fetch tool_search_tool_regex tool_search_tool_bm25"),
}

STEPS: dict[str, Rule] = {
    "google_search_call": WEB_SEARCHES,
    "google_maps_call": Unpriced("grounding in Google Maps"),
    "retrieval_call": Unpriced("grounding in your data"),
    **_all(FREE, "function_call code_execution_call url_context_call file_search_call mcp_server_tool_call"),
    **_all(FREE, "tool_search_call processing_call"),
}
"""The calls among the steps of an Interaction, by type."""

GROUNDING: dict[str, Rule] = {
    **_all(WEB_SEARCHES, "webSearchQueries imageSearchQueries"),
    "retrievalQueries": Unpriced("grounding in your data"),
    **_all(Unpriced("grounding in Google Maps"), "googleMapsWidgetContextToken groundingChunks.maps"),
    **_all(FREE, "web image retrievedContext", "groundingChunks."),
    **_all(FREE, "groundingSupports retrievalMetadata searchEntryPoint sourceFlaggingUris"),
}
"""By the path inside Gemini's `groundingMetadata`."""

USUAL_TIERS = frozenset(
    ("default", "auto", "standard", "on_demand", "1", "global", "not_available", "not_applied", "unspecified")
)
"""In lower case. These have a model's plain price."""
DEARER_TIERS = frozenset(("priority", "fast", "ultrafast", "optimized"))
"""With no rate for one of these, the plain price is a lower bound. For any other, it may be too high."""
