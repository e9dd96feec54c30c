# `Profile` in measure/clients/profile.py explains these keys.
# <N> stands for a text of N characters, which we fill with our own words.
title: Claude Code
version: 2.1.358
recorded: 2026-12-30
dialect: messages
timeout_s: 300
headers:
  anthropic-version: "2023-06-01"
  anthropic-beta: claude-code-20250219,interleaved-thinking-2025-05-14,context-management-2025-06-27,mid-conversation-tool-changes-2026-07-01,thinking-token-count-2026-05-13,advanced-tool-use-2025-11-20,effort-2025-11-24
reading_tool: {name: Read, arguments: {file_path: /project/note.txt}}
optional_tools: [DeferredToolPlaceholder]

fields:
  max_tokens: 32000
  thinking: {type: adaptive, display: omitted}
  output_config: {effort: high}
  context_management: {edits: [{type: clear_thinking_20251015, keep: all}]}
  metadata: {user_id: someone}
  system:
    - {type: text, text: "x-anthropic-billing-header: cc_version=2.1.358.000; cc_entrypoint=sdk-cli;"}
    - {type: text, text: <60>, cache_control: &cached {type: ephemeral}}
    - {type: text, text: <6750>, cache_control: *cached}

turns:
  - - {role: user, content: [{type: text, text: <560>}, {type: text, text: <580>}, {type: text, text: <35>}]}
    - {role: system, content: [{type: text, text: <9330>, cache_control: *cached}]}
  - - role: assistant
      content:
        - {type: thinking, thinking: "The answer should be in that file, so I will open it first.", signature: ""}
        - {type: tool_use, id: call00001, name: Read, input: {file_path: <17>}}
    - {role: user, content: [{type: tool_result, tool_use_id: call00001, content: <120>, cache_control: *cached}]}
  - - {role: assistant, content: [{type: text, text: <40>}]}
    - {role: user, content: [{type: text, text: <30>, cache_control: *cached}]}

tools:
  - name: Agent
    description: <4100>
    input_schema:
      <<: &closed {$schema: "https://json-schema.org/draft/2020-12/schema", type: object, additionalProperties: false}
      required: [description, prompt]
      properties:
        description: &text {type: string, description: <70>}
        prompt: *text
        model: &choice {type: string, enum: [low, medium, high, highest], description: <200>}
        effort: *choice
        run_in_background: &switch {type: boolean, description: <200>}
  - name: Bash
    description: <3100>
    input_schema:
      <<: *closed
      required: [command]
      properties: {command: *text, timeout: &number {type: number, description: <70>}, run_in_background: *switch}
  - name: Edit
    description: <360>
    input_schema:
      <<: *closed
      required: [file_path, old_string, new_string]
      properties: {file_path: *text, old_string: *text, new_string: *text, replace_all: {type: boolean, default: false}}
  - name: ListAgents
    description: <1550>
    input_schema: {<<: *closed, properties: {q: &short {type: string, maxLength: 256}, cursor: *short}}
  - name: Read
    description: <1350>
    input_schema:
      <<: *closed
      required: [file_path]
      properties:
        file_path: *text
        offset: {type: integer, minimum: 0, maximum: 9007199254740991}
        limit: {type: integer, exclusiveMinimum: 0, maximum: 9007199254740991}
  - name: ReportFindings
    description: <1000>
    input_schema:
      <<: *closed
      required: [findings]
      properties:
        findings:
          type: array
          maxItems: 32
          items:
            type: object
            additionalProperties: false
            required: [file]
            properties:
              file: *text
              line: {type: integer, minimum: -9007199254740991, maximum: 9007199254740991}
              category: {type: string, maxLength: 40}
              severity: *choice
  - name: ScheduleWakeup
    description: <3900>
    input_schema: {<<: *closed, properties: {delaySeconds: *number, reason: *text, stop: *switch}}
  - name: Skill
    description: <1400>
    input_schema: {<<: *closed, required: [skill], properties: {skill: *text, args: *text}}
  - name: ToolSearch
    description: <1000>
    input_schema: {<<: *closed, required: [query], properties: {query: *text, max_results: {type: number, default: 5}}}
  - name: Workflow
    description: <4900>
    input_schema:
      <<: *closed
      properties:
        script: {type: string, maxLength: 524288}
        args: {description: <280>}
        resumeFromRunId: {type: string, pattern: "^wf_[a-z0-9-]{6,}$"}
  - {name: DeferredToolPlaceholder, description: <80>, input_schema: {type: object, properties: {}}, defer_loading: true}
  - name: Write
    description: <240>
    input_schema: {<<: *closed, required: [file_path, content], properties: {file_path: *text, content: *text}}

settings:
  format: shell
  path: ~/.claude/${label}.sh
  start: (. ~/.claude/${label}.sh && claude)
  key: '"${${key_variable}:?}"'
  no_key: none # with no token it would send the user's own login
  values:
    ANTHROPIC_AUTH_TOKEN: ${key}
    ANTHROPIC_API_KEY: "" # or it would send this too
    ANTHROPIC_BASE_URL: ${root_url}
    ANTHROPIC_MODEL: ${model}
    ANTHROPIC_DEFAULT_FABLE_MODEL: ${model}
    ANTHROPIC_DEFAULT_OPUS_MODEL: ${model}
    ANTHROPIC_DEFAULT_SONNET_MODEL: ${model}
    ANTHROPIC_DEFAULT_HAIKU_MODEL: ${model}
    CLAUDE_CODE_MAX_CONTEXT_TOKENS: ${context_tokens}
    CLAUDE_CODE_MAX_OUTPUT_TOKENS: ${output_tokens}
    API_TIMEOUT_MS: ${timeout_ms}
    CLAUDE_STREAM_IDLE_TIMEOUT_MS: ${timeout_ms}
    CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS: ${timeout_ms}
    # These two timers cannot be set beyond 5 and 30 minutes.
    API_FORCE_IDLE_TIMEOUT: 0
    CLAUDE_ENABLE_BYTE_WATCHDOG: 0
    # These two would change the prompt between conversations and between turns.
    CLAUDE_CODE_ATTRIBUTION_HEADER: 0
    CLAUDE_CODE_TOTAL_TOKENS_REMINDER: "off"
    CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: 1
  # It compacts 13,000 tokens before the room for a reply, so its opening alone can set that off at every turn.
  small_context:
    below: 65536
    values: {DISABLE_AUTO_COMPACT: 1}
    warning: Claude Code would compact this small a context at every turn, so that is off; use /compact
