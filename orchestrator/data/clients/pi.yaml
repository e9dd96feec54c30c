# `Profile` in measure/clients/profile.py explains these keys.
# <N> stands for a text of N characters, which we fill with our own words.
title: Pi
version: 0.73.1
recorded: 2026-12-30
dialect: chat
timeout_s: 300
reading_tool: {name: read, arguments: {path: /project/note.txt}}

fields: {max_completion_tokens: 16384, reasoning_effort: medium, store: false}

turns:
  - - {role: developer, content: <2300>}
    - {role: user, content: [{type: text, text: <35>}]}
  - - role: assistant
      content: null
      reasoning_content: The answer should be in that file, so I will open it first.
      tool_calls: [{id: call00001, type: function, function: {name: read, arguments: '{"path":"<17>"}'}}]
    - {role: tool, tool_call_id: call00001, content: <120>}
  - - {role: assistant, content: <40>}
    - {role: user, content: [{type: text, text: <30>}]}

tools:
  - type: function
    function:
      name: read
      description: <300>
      strict: false
      parameters:
        type: object
        required: [path]
        properties:
          path: &text {type: string, description: <45>}
          offset: &number {type: number, description: <40>}
          limit: *number
  - type: function
    function:
      name: bash
      description: <250>
      strict: false
      parameters: {type: object, required: [command], properties: {command: *text, timeout: *number}}
  - type: function
    function:
      name: edit
      description: <650>
      strict: false
      parameters:
        type: object
        additionalProperties: false
        required: [path, edits]
        properties:
          path: *text
          edits:
            type: array
            items:
              type: object
              additionalProperties: false
              required: [oldText, newText]
              properties: {oldText: *text, newText: *text}
  - type: function
    function:
      name: write
      description: <130>
      strict: false
      parameters: {type: object, required: [path, content], properties: {path: *text, content: *text}}

settings:
  format: json
  path: ~/.pi/agent/models.json
  start: pi --provider ${label} --model ${model}
  key: "!printenv ${key_variable}" # its versions differ in how they name a variable, and all can run a command
  no_key: none # it lists no model without one
  values:
    providers:
      ${label}:
        baseUrl: ${base_url}
        api: openai-completions
        apiKey: ${key}
        models:
          - id: ${model}
            reasoning: ${thinks}
            input: ${inputs}
            contextWindow: ${context_tokens}
            maxTokens: ${output_tokens}
  additions:
    ~/.pi/agent/settings.json:
      httpIdleTimeoutMs: ${timeout_ms} # from versions after 0.73
      retry:
        provider:
          timeoutMs: ${timeout_ms}
      compaction:
        reserveTokens: ${output_tokens}
        keepRecentTokens: ${output_tokens}
