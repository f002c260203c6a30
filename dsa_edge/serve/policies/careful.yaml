# For any assistant, with no intents: figures and code get more weights, long prompts more keys, and play runs cheap.
rules:
  - name: figures
    when:
      patterns: ['\d\s*[-+*/x×^%]\s*\d', '\d{4,}']
    mode: dense
  - name: code
    when:
      patterns: ['```', '\b(def|class|import|return)\b.*[(:=]']
    rate_floor: conservative
  - name: long-prompt
    when: {min_prompt_tokens: 2048}
    attention_budget: 4096
  - name: playful
    when: {min_temperature: 1.1}
    mode: aggressive
