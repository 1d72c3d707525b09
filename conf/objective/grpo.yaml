# Group relative policy optimization: the model answers each prompt several times, and learns from the rewards.
# The names and defaults are TRL's, but trainer.batch_size counts prompts.
_target_: framework.objectives.Grpo
reward_funcs: []  # import paths of functions as TRL takes them; with none, an answer earns 1 if it is the data's
reward_weights: null  # one for each function; null: all 1
pattern: ${oc.select:callbacks.score.pattern,null}  # without functions: what must be the same in both answers
num_generations: 8  # answers to each prompt
max_completion_length: 512
temperature: 1.0
top_p: 1.0
top_k: 0  # 0: all tokens
loss_type: dapo  # the mean over the step's tokens; grpo: over its answers' means; dr_grpo: as if all had the most tokens
scale_rewards: group  # divides advantages by the standard deviation of the group, of the batch, or by none
num_iterations: 1  # updates with each batch of answers
epsilon: 0.2  # A token's probability ratio is clipped to 1 - epsilon and 1 + epsilon_high.
epsilon_high: null  # null: epsilon
beta: 0.0  # the weight of the KL divergence from the starting model
answers_at_once: 256  # that one replica generates at a time; lower it if their cache does not fit
