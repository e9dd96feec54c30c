# `Profile` in measure/clients/profile.py explains these keys.
# <N> stands for a text of N characters, which we fill with our own words.
title: Codex
version: 0.177.3
recorded: 2026-12-30
dialect: responses
timeout_s: 300
reading_tool: {name: exec_command, arguments: {cmd: cat note.txt}}
optional_tools: [message_user, multi_agent_v1, goals, web_search]

fields:
  tool_choice: auto
  parallel_tool_calls: true
  reasoning: {summary: auto}
  store: false
  include: [reasoning.encrypted_content]
  prompt_cache_key: conversation-1
  client_metadata: {session_id: conversation-1}

turns:
  - - {type: message, id: msg_1, role: developer, content: [{type: input_text, text: <16980>}]}
    - type: message
      id: msg_2
      role: developer
      content: [{type: input_text, text: <580>}, {type: input_text, text: <3880>}]
    - {type: message, id: msg_3, role: user, content: [{type: input_text, text: <400>}]}
    - {type: message, id: msg_4, role: user, content: [{type: input_text, text: <35>}]}
  - - type: reasoning
      id: rs_1
      summary: []
      content: [{type: reasoning_text, text: "The answer should be in that file, so I will open it first."}]
      encrypted_content: ""
    - {type: function_call, id: fc_1, call_id: call00001, name: exec_command, arguments: '{"cmd": "<12>"}'}
    - {type: function_call_output, id: fco_1, call_id: call00001, output: <120>}
  - - {type: message, role: assistant, content: [{type: output_text, text: <40>}]}
    - {type: message, id: msg_5, role: user, content: [{type: input_text, text: <30>}]}

tools:
  - <<: &function {type: function, strict: false}
    name: exec_command
    description: <500>
    parameters:
      <<: &closed {type: object, additionalProperties: false}
      required: [cmd]
      properties:
        cmd: &text {type: string, description: <70>}
        workdir: *text
        tty: &switch {type: boolean, description: <70>}
        yield_time_ms: &number {type: number, description: <80>}
        prefix_rule: &texts {type: array, items: {type: string}, description: <100>}
        sandbox_permissions: &choice {type: string, enum: [usual, raised], description: <100>}
  - <<: *function
    name: write_stdin
    description: <250>
    parameters: {<<: *closed, required: [session_id], properties: {session_id: *number, chars: *text}}
  - type: namespace
    name: message_user
    description: <25>
    tools:
      - <<: *function
        name: request_user_input
        description: <550>
        parameters:
          <<: *closed
          required: [questions]
          properties:
            questions:
              type: array
              items:
                <<: *closed
                required: [question, options]
                properties:
                  question: *text
                  options: &records {type: array, items: {<<: *closed, properties: {type: *text, description: *text}}}
  - <<: *function
    name: view_image
    description: <100>
    parameters: {<<: *closed, required: [path], properties: {path: *text}}
  - {<<: *function, name: list_agent_models, description: <145>, parameters: {<<: *closed, properties: {}}}
  - type: namespace
    name: multi_agent_v1
    description: <45>
    tools:
      - {<<: *function, name: close_agent, description: <300>, parameters: &one {<<: *closed, properties: {id: *text}}}
      - {<<: *function, name: resume_agent, description: <90>, parameters: *one}
      - <<: *function
        name: send_input
        description: <800>
        parameters: &sent {<<: *closed, properties: {message: *text, items: *records, interrupt: *switch}}
      - {<<: *function, name: spawn_agent, description: <4800>, parameters: *sent}
      - {<<: *function, name: wait_agent, description: <370>, parameters: {<<: *closed, properties: {targets: *texts}}}
  - type: namespace
    name: goals
    description: <30>
    tools:
      - <<: *function
        name: create_goal
        description: <420>
        parameters: {<<: *closed, required: [objective], properties: {objective: *text, token_budget: {type: integer}}}
      - {<<: *function, name: get_goal, description: <120>, parameters: {<<: *closed, required: [], properties: {}}}
      - {<<: *function, name: update_goal, description: <1800>, parameters: {<<: *closed, properties: {status: *choice}}}
  - {type: web_search, external_web_access: false}

settings:
  format: toml
  path: ~/.codex/${label}.config.toml
  start: codex --profile ${label}
  key: ${key_variable}
  values:
    model: ${model}
    model_provider: ${label}
    model_context_window: ${context_tokens}
    model_auto_compact_token_limit: ${input_tokens} # it has no limit on a reply, so this keeps room for one
    web_search: disabled # only its maker's servers can run that tool
    model_providers:
      ${label}:
        name: ${label}
        base_url: ${base_url}
        wire_api: responses
        env_key: ${key}
        stream_idle_timeout_ms: ${timeout_ms}
    analytics: {enabled: false}
