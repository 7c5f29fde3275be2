- &assistant
  name: assistant
  description: Every key that llama.cpp takes
  backend: llama-cpp
  parameters:
    model: model.gguf
    temperature: 0.6
    top_p: 0.9
    top_k: 20
    min_p: 0.02
    typical_p: 0.95
    frequency_penalty: -0.5
    presence_penalty: 0.5
    repeat_penalty: 1.1
    repeat_last_n: 32
    seed: 7
    ignore_eos: false
    max_tokens: 2048
  context_size: 16_384
  parallel: 2
  threads: 4
  gpu_layers: -1
  main_gpu: 1
  tensor_split: 3,1
  n_cpu_moe: 8
  stopwords: [no, "\n\n"]
  system_prompt: Svar på norsk.
  template:
    chat: "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    completion: |
      {{.SystemPrompt}} {{.Metadata.language}} {{.ReasoningEffort}}
      {{.Input}}
  mmproj: mmproj.gguf
  cache_type_k: Q8_0
  cache_type_v: q4_0
  llama_cpp:
    flash_attn_type: enabled
    sampling.top_k: 10
    lora_adapters: [one.gguf]
  llama_server_args: [--no-warmup]
- <<: *assistant
  name: 3.10
  context_size: -1
  tensor_split: [1, 1]
  stopwords: END
---
parameters:
  model: huggingface://owner/repo/file.gguf
embeddings: true
description:
---
name: old
backend: ctransformers
type: gpt2
parameters: {model: old.bin}
