# What each study of commit 8056209 gives on a planted model. `planted.Found` holds today's studies to it.
broad_counter ablation:
  tables:
    ablation.csv: [block, count, input, prediction, valid, correct, assay, method, k, role, heads, selected, format_only,
      due, retrievers]
    ablation_format.csv: [block, count, input, prediction, valid, correct, head, method, clean_valid, unchanged, kind, due]
    ablation_repair.csv: [block, input, removed, clean, ablated, score, k]
  estimates: [measure, assay, method, k, role, value, low, high, n, head, detail, part]
  measures: [accuracy, wrong, invalid, count_change, effect, restored_by_constant, invalid_when_zeroed, repair, bank_effect,
    bank_wrong_effect, bank_invalid, bank_accuracy]
broad_counter restoration:
  tables:
    restoration.csv: [block, count, input, expected, error, patch, layer, effect, reaches]
  estimates: [measure, patch, value, low, high, n, layer]
  measures: [error, effect, damage, early_effect, early_over_ordinary, fading]
broad_counter serial:
  tables:
    serial.csv: [block, count, input, expected, error, condition, stages]
  estimates: [measure, contrast, detail, value, low, high, n]
  measures: [effect]
broad_counter transplant:
  tables:
    transplant_answer.csv: [block, count, input, prediction, valid, correct, source_count, both_correct, source_prediction,
      donor, scope, layer, agrees, donor_block, layers_above, due]
    transplant_apart.csv: [block, count, input, due, prediction, valid, correct, donor_block, scope, layer, layers_above,
      source_count, both_correct, source_prediction, agrees, apart]
  estimates: [measure, donor, scope, layer, value, low, high, n, apart]
  measures: [agreement, source_count_match, late_effect, late_over_control, match_apart, late_match_apart]
targeted_counter ablation:
  tables:
    ablation.csv: [block, count, input, due, prediction, valid, correct, assay, method, k, role, heads, selected, format_only,
      retrievers]
    ablation_format.csv: [block, count, input, due, prediction, valid, correct, head, method, clean_valid, unchanged, kind]
    ablation_repair.csv: [block, input, removed, clean, ablated, score, k]
    ablation_successor.csv: [block, count, input, answer, valid, correct, exact_trace, error_missed, error_repeated, error_invented,
      error_miscounted, error_malformed, role, heads, error_reordered, due]
  estimates: [measure, assay, method, k, role, value, low, high, n, head, detail, part, outcome]
  measures: [accuracy, wrong, invalid, effect, restored_by_constant, invalid_when_zeroed, repair, successor, successor_effect,
    bank_effect, bank_wrong_effect, bank_invalid, bank_accuracy, successor_wrong_effect]
targeted_counter sources:
  tables:
    sources.csv: [block, count, input, due, prediction, valid, correct, source, role, tokens_blocked, assay]
  estimates: [measure, assay, source, role, value, low, high, n]
  measures: [accuracy, wrong, invalid, effect, wrong_effect, loss]
targeted_counter transplant:
  tables:
    transplant_selection.csv: [block, count, input, d, k, same_character, due, layer, shift, direction]
    transplant_counter.csv: [block, count, input, d, k, same_character, due, follows_source, follows_target, layer, scope,
      condition, replicate, horizon, direction]
    transplant_answer.csv: [block, count, input, prediction, valid, correct, source_count, both_correct, source_prediction,
      donor, scope, layer, agrees, donor_block, layers_above, due]
    transplant_steps.csv: [block, count, input, d, k, direction, same_character, due, follows_source, step, layer, scope,
      condition, replicate]
    transplant_apart.csv: [block, count, input, due, prediction, valid, correct, donor_block, scope, layer, layers_above,
      source_count, both_correct, source_prediction, agrees, apart]
  estimates: [measure, pairs, scope, horizon, condition, detail, value, low, high, n, donor, layer, direction, step, apart]
  measures: [follows_source, counter_effect, agreement, source_count_match, late_effect, logit_shift, follows_source_by_direction,
    counter_effect_by_direction, keeps_following, late_over_control, match_apart, late_match_apart]
last_needle_counter steering:
  tables:
    steering.csv: [block, count, input, prediction, valid, correct, direction, sign, expected, clean_correct, expected_shift,
      moved, layer, due]
  estimates: [measure, inputs, direction, layer, value, low, high, n]
  measures: [expected_shift, moved, most_moved]
last_needle_counter removal:
  tables:
    removal.csv: [block, count, input, prediction, valid, correct, layer, removed, clean_correct, error, due]
    removal_tests.csv: [inputs, layer, excess_error, p, p_holm, n]
  estimates: [measure, inputs, layer, value, low, high, n, removed]
  measures: [excess_error, invalid, late_invalid, late_excess_error]
boxes_tracker circuit:
  tables:
    circuit.csv: [layer, head, target, heads, difference, relative, chosen]
    circuit_faithfulness.csv: [trial, target, kept, top_k, log_probability, heads, head]
  estimates: [measure, target, heads, value, low, high, n, kept, head, of]
  measures: [size, overlap, late_overlap_lead, top_k, over_random, group_top_k, minimality, groups, lead_over_chance, faithfulness,
    ceiling, needed]
boxes_tracker subspace:
  tables:
    subspace.csv: [trial, order description, order put, content description, content put, split, layer, patch, learnt_for]
    subspace_masks.csv: [order description, order put, content description, content put, component, layer]
  estimates: [measure, layer, patch, learnt_for, label, value, low, high, n, detail]
  measures: [accuracy, rank, overlap, order_gain, transfer, over_same_order]
boxes_tracker rank_shift:
  tables:
    rank_shift.csv: [trial, scope, role, logit, rank]
    rank_shift_stories.csv: [trial, scope, phrase, correct, query_place, place, role, logit, rank]
  estimates: [measure, scope, of, role, value, low, high, n, detail, outcome, query_place, place]
  measures: [shift, excess, excess_in_all, shift_by_outcome, outcome_gap, over_mention, shift_by_place, nearness]
boxes_tracker erase:
  tables:
    erase.csv: [trial, token, layer, method, valid, correct, named, others, operation, split, target, success, intruded, error,
      exact_success, neighbour_chance, found]
    erase_every_layer.csv: [trial, token, method, valid, correct, named, others, intruded, error, target, success, exact_success,
      operation]
  estimates: [measure, operation, token, layer, method, value, low, high, n, detail]
  measures: [target, others, success, best, effect, exact_best, exact_effect, found, every_layer_effect]
boxes_tracker failures:
  tables:
    failures.csv: [trial, present, claimed, hits, valid, correct, omitted, scenario, split, prompt]
    failures_repair.csv: [trial, token, layer, method, valid, correct, named, others, scenario, split, intruded, error, found]
  estimates: [measure, scenario, prompt, value, low, high, n, detail]
  measures: [degeneration, accuracy, precision, recall, excess, best, effect, specific, exact_best, exact_effect, found]
boxes_tracker state_probes:
  tables:
    state_probes.csv: [block, operations, correct, hits, claimed, present, non_trivial_right, non_trivial_cells, all_right,
      all_cells, target, split, readout, layer, elsewhere_right, elsewhere_cells, right_in_class_0, size_of_class_0, right_in_class_1,
      size_of_class_1, boxes]
    state_probes_competence.csv: [block, first_token, guess]
  estimates: [measure, target, metric, layer, value, low, high, n, detail, readout, operations]
  measures: [by_layer, gain, chosen, over_guessing, prior, prior_lead, balanced, balanced_gain, elsewhere]
boxes_tracker tag_probes:
  tables:
    tag_probes.csv: [block, kind, phrase, hits, claimed, present, pair_right, pair_cells, box_right, box_cells, object_right,
      object_cells, target, split, readout, layer, every_pair_right, every_pair_cells, right_in_class_0, size_of_class_0,
      right_in_class_1, size_of_class_1, right_in_class_2, size_of_class_2, earlier_right, earlier_cells]
    tag_probes_competence.csv: [block, first_token, guess]
    tag_probes_structure.csv: [target, layer, quantity, classes, mean, sd, probes]
  estimates: [measure, target, metric, layer, value, low, high, n, detail, readout, kind, phrase, classes]
  measures: [by_layer, gain, chosen, over_guessing, by_kind, by_phrase, fading, balanced, balanced_gain, cosine, components,
    norm_kept]
boxes_tracker behavior:
  tables:
    behavior.csv: [block, input, operations, local_operations, local_puts, local_removes, local_moves, size, query, answer,
      valid, correct, exact_trace, error_missed, error_extra, error_malformed, error_not_a_list, present, claimed, hits, first_token,
      guess, top_k, logit, rank, only, correct_by_nouns]
    behavior_outputs.jsonl: [block, input, operations, local_operations, local_puts, local_removes, local_moves, size, query,
      answer, valid, correct, exact_trace, error_missed, error_extra, error_malformed, error_not_a_list, prompt, gold, output,
      present, claimed, hits, first_token, guess, top_k, logit, rank, only, correct_by_nouns]
  estimates: [measure, value, low, high, n, label, level, kind, operations]
  measures: [accuracy, accuracy_by_label, error, precision, recall, first_token, top_k, logit, rank, accuracy_if_not_empty,
    accuracy_by_nouns, accuracy_by_operations, precision_by_operations, recall_by_operations, first_token_by_operations, top_k_by_operations,
    logit_by_operations, rank_by_operations, accuracy_by_kind, precision_by_kind, recall_by_kind, first_token_by_kind, top_k_by_kind,
    logit_by_kind, rank_by_kind, cost_of_operations, matched_cost, first_token_lead, over_guessing]
boxes_tracker put_shift:
  tables:
    put_shift.csv: [trial, scope, role, logit, rank]
    put_shift_stories.csv: [trial, scope, phrase, correct, query_place, place, role, logit, rank]
  estimates: [measure, scope, of, role, value, low, high, n, detail, outcome]
  measures: [shift, excess, excess_in_all, shift_by_outcome, outcome_gap]
boxes_tracker erase_variants:
  tables:
    erase_variants.csv: [trial, token, layer, method, strength, valid, correct, named, others, intruded, error, target, success,
      exact_success, operation]
  estimates: [measure, operation, token, method, strength, layer, value, low, high, n]
  measures: [target, others, success]
boxes_tracker remove_patching:
  tables:
    remove_patching.csv: [trial, donor, part, method, layer, returned]
  estimates: [measure, donor, part, method, layer, value, low, high, n]
  measures: [returned]
targeted_counter heads:
  tables:
    heads.csv: [block, count, input, needles, layer, head, score, value, chance, control, coverage, picks, queries]
    heads_selection.csv: [block, count, input, needles, layer, head, score, value, chance, control, coverage, picks, queries]
    heads_initial.csv: [block, count, input, needles, layer, head, score, value, chance, control, coverage, picks, queries]
    heads_profile.csv: [score, head, query, n, needle, share]
    heads_attention.jsonl: [label, queries, marked, first_query, needles, item_queries, answer_queries, tokens, heads, best,
      weights]
  estimates: [measure, score, head, value, low, high, n, detail, count]
  measures: [score, top_score, chance, control, excess, over_twice_chance, over_twice_control, coverage, coverage_by_count,
    initial_score, gain_over_initial, shallow_minus_deep, first_layer_lead, last_layer_lead, picks, excess_by_count, picks_by_count,
    worst_picks]
broad_counter patching:
  tables:
    patching.csv: [pair, block, layer, place, change, restored, contrast]
    patching_contrasts.jsonl: [contrast, description]
  estimates: [measure, contrast, place, layer, value, low, high, n]
  measures: [restored]
broad_counter discovery:
  tables:
    discovery_contrasts.jsonl: [contrast, description, possible_nodes, all_nodes, reason]
    discovery.csv: [contrast, trial, nodes, node, draw, pair, block, clean, corrupted, metric]
    discovery_nodes.csv: [contrast, node, layer, kind, head, span, effect, low, high, importance, role, attends_to, attention,
      B_h, T_h, previous_token, duplicate_token, induction, own_token, direct, copies, promotes]
    discovery_edges.csv: [contrast, sender, receiver, input, estimate, effect, kept]
    discovery_examples.jsonl: [contrast, position, span, clean, corrupted]
  estimates: [measure, contrast, value, low, high, n, trial, size]
  measures: [faithfulness, ceiling, random_nodes, other_heads, knock_out, random_knock_out, circuit_right, model_right, nodes,
    node_share, share_of_all_nodes, edges, agreement, rank_agreement, by_size]
