task: products_write
dataset_path: json
dataset_kwargs:
  data_files:
    test: benchmarks/lm_eval_tasks/products.jsonl
test_split: test
output_type: generate_until
doc_to_text: question
doc_to_target: " {{answer}}"
generation_kwargs:
  until: ["\n", ".", ",", ";", ")", "="]
  max_gen_toks: 6
  do_sample: false
metric_list:
  - metric: exact_match
