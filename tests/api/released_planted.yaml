# What each study of version 0.1.0 gives on a planted model. `planted.Found` holds today's studies to it.
broad_counter ablation:
  tables:
    ablation.csv: [block, count, input, prediction, valid, correct, assay, method, k, role, heads, selected, format_only]
    ablation_format.csv: [block, count, input, prediction, valid, correct, head, method, clean_valid, unchanged, kind]
    ablation_repair.csv: [block, input, removed, clean, ablated, score, k]
  estimates: [measure, assay, method, k, role, value, low, high, n, head, detail, part]
  measures: [accuracy, wrong, invalid, count_change, effect, restored_by_constant, invalid_when_zeroed, repair]
broad_counter restoration:
  tables:
    restoration.csv: [block, count, input, expected, error, patch, layer, effect]
  estimates: [measure, patch, value, low, high, n, layer]
  measures: [error, effect]
broad_counter serial:
  tables:
    serial.csv: [block, count, input, expected, error, condition, stages]
  estimates: [measure, contrast, detail, value, low, high, n]
  measures: [effect]
broad_counter transplant:
  tables:
    transplant_answer.csv: [block, count, input, prediction, valid, correct, source_count, both_correct, source_prediction,
      donor, scope, layer, agrees, donor_block, layers_above]
  estimates: [measure, donor, scope, layer, value, low, high, n]
  measures: [agreement, source_count_match, late_effect]
targeted_counter ablation:
  tables:
    ablation.csv: [block, count, input, due, prediction, valid, correct, assay, method, k, role, heads, selected, format_only]
    ablation_format.csv: [block, count, input, due, prediction, valid, correct, head, method, clean_valid, unchanged, kind]
    ablation_repair.csv: [block, input, removed, clean, ablated, score, k]
    ablation_successor.csv: [block, count, input, answer, valid, correct, exact_trace, error_missed, error_repeated, error_invented,
      error_miscounted, error_malformed, role, heads]
  estimates: [measure, assay, method, k, role, value, low, high, n, head, detail, part, outcome]
  measures: [accuracy, wrong, invalid, effect, restored_by_constant, invalid_when_zeroed, repair, successor, successor_effect]
targeted_counter sources:
  tables:
    sources.csv: [block, count, input, due, prediction, valid, correct, source, role, tokens_blocked, assay]
  estimates: [measure, assay, source, role, value, low, high, n]
  measures: [accuracy, wrong, invalid, effect]
targeted_counter transplant:
  tables:
    transplant_selection.csv: [block, count, input, d, k, same_character, due, layer, shift]
    transplant_counter.csv: [block, count, input, d, k, same_character, due, follows_source, follows_target, layer, scope,
      condition, replicate, horizon]
    transplant_answer.csv: [block, count, input, prediction, valid, correct, source_count, both_correct, source_prediction,
      donor, scope, layer, agrees, donor_block, layers_above]
  estimates: [measure, pairs, scope, horizon, condition, detail, value, low, high, n, donor, layer]
  measures: [follows_source, counter_effect, agreement, source_count_match, late_effect]
last_needle_counter steering:
  tables:
    steering.csv: [block, count, input, prediction, valid, correct, direction, sign, expected, clean_correct, expected_shift,
      moved, layer]
  estimates: [measure, inputs, direction, layer, value, low, high, n]
  measures: [expected_shift, moved]
last_needle_counter removal:
  tables:
    removal.csv: [block, count, input, prediction, valid, correct, layer, removed, clean_correct, error]
    removal_tests.csv: [inputs, layer, excess_error, p, p_holm]
  estimates: [measure, inputs, layer, value, low, high, n, removed]
  measures: [excess_error, invalid]
boxes_tracker circuit:
  tables:
    circuit.csv: [layer, head, target, heads, difference, relative, chosen]
    circuit_faithfulness.csv: [trial, target, kept, top_k, log_probability, heads, head]
  estimates: [measure, target, heads, value, low, high, n, kept, head, of]
  measures: [size, overlap, late_overlap_lead, top_k, over_random, group_top_k, minimality]
boxes_tracker subspace:
  tables:
    subspace.csv: [trial, order description, order put, content description, content put, split, layer, patch, learnt_for]
    subspace_masks.csv: [order description, order put, content description, content put, component, layer]
  estimates: [measure, layer, patch, learnt_for, label, value, low, high, n, detail]
  measures: [accuracy, rank, overlap, order_gain, transfer]
boxes_tracker rank_shift:
  tables:
    rank_shift.csv: [trial, scope, role, logit, rank]
  estimates: [measure, scope, of, role, value, low, high, n, detail]
  measures: [shift, excess]
boxes_tracker erase:
  tables:
    erase.csv: [trial, token, layer, method, valid, correct, named, others, operation, split, target, success]
  estimates: [measure, operation, token, layer, method, value, low, high, n, detail]
  measures: [target, others, success, best, effect]
boxes_tracker failures:
  tables:
    failures.csv: [trial, present, claimed, hits, valid, correct, omitted, scenario, split, prompt]
    failures_repair.csv: [trial, token, layer, method, valid, correct, named, others, scenario, split]
  estimates: [measure, scenario, prompt, value, low, high, n, detail]
  measures: [degeneration, accuracy, precision, recall, excess, best, effect]
boxes_tracker state_probes:
  tables:
    state_probes.csv: [block, operations, correct, hits, claimed, present, non_trivial_right, non_trivial_cells, all_right,
      all_cells, target, split, readout, layer]
    state_probes_competence.csv: [block, first_token, guess]
  estimates: [measure, target, metric, layer, value, low, high, n, detail, readout, operations]
  measures: [by_layer, gain, chosen, over_guessing, prior, prior_lead]
boxes_tracker tag_probes:
  tables:
    tag_probes.csv: [block, kind, phrase, hits, claimed, present, pair_right, pair_cells, box_right, box_cells, object_right,
      object_cells, target, split, readout, layer, every_pair_right, every_pair_cells]
    tag_probes_competence.csv: [block, first_token, guess]
  estimates: [measure, target, metric, layer, value, low, high, n, detail, readout, kind, phrase]
  measures: [by_layer, gain, chosen, over_guessing, by_kind, by_phrase, fading]
