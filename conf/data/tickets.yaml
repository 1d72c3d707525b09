path: bundled:tickets  # a file, a folder, a pattern, a Hugging Face dataset id, or a list of those or of entries
val_path: auto  # auto: the validation files of a bundled task or of a folder. {NAME: PATH, ...} names several.
test_path: auto
revision: null  # of a Hugging Face dataset: a branch, a tag or a commit
max_samples: null  # of each split, for a quick try
val_fraction: 0.0  # of path, held out for validation
max_length: null  # tokens per sample; null: the model's own limit, or 2048 if too_long is truncate or drop
too_long: null  # refuse, truncate or drop; null: truncate if max_length is set, and else refuse
shuffle: true
columns:  # for a data format that is not detected; response alone means plain text
  prompt: null
  response: null
  system: null
  input: null  # what follows the prompt
  history: null
  tools: null
  messages: null
  rejected: null  # the worse answer of a preference pair, whose better one is response
  score: null  # a rating of the answer
filter: {}  # the values that a column must have, such as data.filter.split=train or data.filter.meta.grade=[a,b]
fields: []  # columns of numbers that reach the objective as sample_fields
min_score: null  # records with a lower value in columns.score are dropped
system: null  # a system prompt for the records that have none
encoding: auto  # auto reads UTF-8, UTF-16 and UTF-32; name any other, such as cp1252
template: null  # null: the model's own, or plain if it has none. Or plain, chatml, or a Jinja file.
template_args: {}  # such as +data.template_args.enable_thinking=false
template_date: null  # for a template that writes the date, as YYYY-MM-DD; null: the day on which the run started
parse_special_tokens: false  # true: a special token that is typed into the data becomes that token
unrenderable: refuse  # or drop: records with tool calls or images that the template has no place for
pseudonyms:  # identifiers that are replaced by keyed stand-ins before tokenizing
  kinds: []  # all, or a list of email, phone, card, iban, person, address, number, ip and credential
  names: null  # a file of names, one a line
  patterns: null  # a file of regular expressions, one a line
  key_file: null  # made if it is missing; null: horseshoe/pseudonyms.key in the user's config folder
  models: [openai/privacy-filter, dslim/bert-base-NER]  # token classifiers, for the kinds from person on
  labels: {}  # the kinds of other models' labels, such as +data.pseudonyms.labels.SURNAME=person
  device: cpu  # or cuda, for those models
corrupt_steps: []  # steps whose answers are replaced by random tokens, to provoke spikes
on_change: refuse  # or resume: continue from a checkpoint although the training samples have changed
cache_dir: null  # null: horseshoe/samples in the user's cache folder
