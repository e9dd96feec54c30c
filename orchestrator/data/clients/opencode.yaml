# `Profile` in measure/clients/profile.py explains these keys.
# <N> stands for a text of N characters, which we fill with our own words.
title: OpenCode
version: 1.19.5
recorded: 2026-12-30
dialect: chat
timeout_s: 300 # assumed, from the other clients
reading_tool: {name: read, arguments: {filePath: /project/note.txt}}

fields: {max_tokens: 8192, tool_choice: auto}

side_requests:
  - max_tokens: 8192 # for the conversation's title
    messages: [{role: system, content: <2100>}, {role: user, content: <40>}, {role: user, content: <37>}]

turns:
  - - {role: system, content: <9530>}
    - {role: user, content: <37>}
  - - role: assistant
      content: ""
      reasoning_content: The answer should be in that file, so I will open it first.
      tool_calls: [{id: call00001, type: function, function: {name: read, arguments: '{"filePath":"<17>"}'}}]
    - {role: tool, tool_call_id: call00001, content: <120>}
  - - {role: assistant, content: <40>}
    - {role: user, content: <30>}

tools:
  - type: function
    function:
      name: bash
      description: <4700>
      parameters:
        <<: &object {$schema: "https://json-schema.org/draft/2020-12/schema", type: object}
        required: [command]
        properties:
          command: &text {type: string, description: <60>}
          timeout: {type: integer, minimum: -9007199254740991, exclusiveMinimum: 0, maximum: 9007199254740991}
          workdir: *text
  - type: function
    function:
      name: edit
      description: <1370>
      parameters:
        <<: *object
        required: [filePath, oldString, newString]
        properties: {filePath: *text, oldString: *text, newString: *text, replaceAll: {type: boolean}}
  - type: function
    function:
      name: glob
      description: <700>
      parameters: &search {<<: *object, required: [pattern], properties: {pattern: *text, path: *text}}
  - {type: function, function: {name: grep, description: <750>, parameters: *search}}
  - type: function
    function:
      name: read
      description: <1250>
      parameters:
        <<: *object
        required: [filePath]
        properties: {filePath: *text, offset: &count {type: integer, minimum: 0, maximum: 9007199254740991}, limit: *count}
  - type: function
    function: {name: skill, description: <400>, parameters: {<<: *object, required: [name], properties: {name: *text}}}
  - type: function
    function:
      name: task
      description: <3250>
      parameters: {<<: *object, required: [description, prompt], properties: {description: *text, prompt: *text}}
  - type: function
    function:
      name: todowrite
      description: <2050>
      parameters:
        <<: *object
        required: [todos]
        properties:
          todos: {type: array, items: {type: object, required: [content], properties: {content: *text, status: *text}}}
  - type: function
    function:
      name: webfetch
      description: <850>
      parameters:
        <<: *object
        required: [url]
        properties: {url: *text, format: {type: string, enum: [text, html], default: text}, timeout: {type: number}}
  - type: function
    function:
      name: write
      description: <620>
      parameters: {<<: *object, required: [content, filePath], properties: {content: *text, filePath: *text}}

settings:
  format: json
  path: ~/.config/opencode/${label}.jsonc
  start: OPENCODE_CONFIG=~/.config/opencode/${label}.jsonc opencode
  key: "{env:${key_variable}}"
  values:
    $schema: https://opencode.ai/config.json # or it would write this into the file
    model: ${label}/${model}
    small_model: ${label}/${model} # or another provider may be asked for titles
    provider:
      ${label}:
        npm: "@ai-sdk/openai-compatible"
        options:
          baseURL: ${base_url}
          apiKey: ${key}
          timeout: ${timeout_ms}
          headerTimeout: ${timeout_ms}
          chunkTimeout: ${timeout_ms}
        models:
          ${model}:
            modalities:
              input: ${inputs}
              output: [text]
            limit:
              context: ${context_tokens}
              output: ${output_tokens}
