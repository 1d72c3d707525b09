path: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hugging Face id or folder, whose config decides the architecture
architecture: null
