"""Builds the attributions for the features of (row, candidate) pairs."""

from collections.abc import Iterator

import numpy as np

from duckrt.attribution.allocation import distribute_effect
from duckrt.attribution.descriptions import CANDIDATE_NOUNS, DescriptionFormatter, build_number_attribution
from duckrt.attribution.explanation import Attribution, FeatureGroup
from duckrt.attribution.preferences import INDIRECT_PREFERENCE, OBSCURE_PREFERENCE
from duckrt.attribution.sentences import Phrase, ValueFormat
from duckrt.common.timestamps import MICROS_PER_DAY, format_duration
from duckrt.features.specs import get_feature_source
from duckrt.heads.candidates.class_scorer import ClassScorer, ClassScores
from duckrt.heads.candidates.feature_names import describe_all_interactions, describe_owner_interactions
from duckrt.heads.candidates.generation import CandidateBatches
from duckrt.heads.candidates.pairs import GLOBAL_STATISTICS, CandidateFeature, CandidatePairs, CandidateStatistic
from duckrt.heads.candidates.sources import CandidateSource
from duckrt.heads.candidates.vocabulary import LabelDomain

# The statistics that are not listed here belong to the class scorer.
DESCRIPTION_TEMPLATES = {
    CandidateStatistic.COUNT: "times this {noun} is among {rows}",
    CandidateStatistic.SHARE: "this {noun}'s share of {rows}",
    CandidateStatistic.FAST_DECAY_COUNT: "times this {noun} is among {rows}, fading quickly with age",
    CandidateStatistic.SLOW_DECAY_COUNT: "times this {noun} is among {rows}, fading slowly with age",
    CandidateStatistic.OCCASION_DECAY_COUNT: "times this {noun} is among the last few of {rows}, fading with each",
    CandidateStatistic.RECENCY: "days since this {noun} was last among {rows}",
    CandidateStatistic.MEAN_GAP: "usual days between repeats of this {noun} among {rows}",
    CandidateStatistic.COOCCURRENCE: "how much this {noun} goes with the others among {rows}",
    CandidateStatistic.GLOBAL_SHARE: "this {noun}'s share of {rows}",
    CandidateStatistic.GLOBAL_TREND: "this {noun}'s recent share of {rows}, against its usual share",
    CandidateStatistic.GLOBAL_RECENCY: "days since this {noun} was last among {rows}",
    CandidateStatistic.ITEM_AGE: "days since this {noun} first appeared",
    CandidateStatistic.OWNER_TOTAL: "number of choices among {rows}",
}
# The statement in `reason`, the format of its value, and its preference.
STATEMENTS = {
    CandidateStatistic.COUNT: ("This {noun} accounts for {value} of {rows}", ValueFormat.NUMBER, 1.0),
    CandidateStatistic.SHARE: ("This {noun} makes up {value} of {rows}", ValueFormat.FRACTION, 1.0),
    CandidateStatistic.FAST_DECAY_COUNT: (
        "This {noun} has a recency-weighted count of {value} among {rows}",
        ValueFormat.NUMBER,
        OBSCURE_PREFERENCE,
    ),
    CandidateStatistic.SLOW_DECAY_COUNT: (
        "This {noun} has an age-weighted count of {value} among {rows}",
        ValueFormat.NUMBER,
        OBSCURE_PREFERENCE,
    ),
    CandidateStatistic.OCCASION_DECAY_COUNT: (
        "This {noun} has a weighted count of {value} among the last few of {rows}",
        ValueFormat.NUMBER,
        OBSCURE_PREFERENCE,
    ),
    CandidateStatistic.RECENCY: ("This {noun} was last among {rows} {value} ago", ValueFormat.DAYS, 1.0),
    CandidateStatistic.MEAN_GAP: ("This {noun} repeats among {rows} every {value}", ValueFormat.DAYS, 1.0),
    CandidateStatistic.COOCCURRENCE: (
        "This {noun} goes with the others among {rows} with a strength of {value}",
        ValueFormat.NUMBER,
        1.0,
    ),
    CandidateStatistic.GLOBAL_SHARE: ("This {noun} makes up {value} of {rows}", ValueFormat.FRACTION, 1.0),
    CandidateStatistic.GLOBAL_TREND: (
        "This {noun}'s recent share of {rows}, against its usual share, is {value}",
        ValueFormat.NUMBER,
        INDIRECT_PREFERENCE,
    ),
    CandidateStatistic.GLOBAL_RECENCY: ("This {noun} was last among {rows} {value} ago", ValueFormat.DAYS, 1.0),
    CandidateStatistic.ITEM_AGE: ("This {noun} first appeared {value} ago", ValueFormat.DAYS, 1.0),
    CandidateStatistic.OWNER_TOTAL: (
        "The number of choices among {rows} is {value}",
        ValueFormat.NUMBER,
        INDIRECT_PREFERENCE,
    ),
}
# These are computed in time units and displayed in days.
DURATION_STATISTICS = (
    CandidateStatistic.RECENCY,
    CandidateStatistic.MEAN_GAP,
    CandidateStatistic.GLOBAL_RECENCY,
    CandidateStatistic.ITEM_AGE,
)
# These are 0, or for a duration missing, only if the candidate never occurs.
OCCURRENCE_STATISTICS = (CandidateStatistic.COUNT, CandidateStatistic.SHARE, CandidateStatistic.RECENCY)
GLOBAL_SUBGROUP = "global"


def describe_pair_features(
    formatter: DescriptionFormatter,
    candidates: CandidateBatches,
    pairs: CandidatePairs,
    effects: np.ndarray,
    medians: np.ndarray,
) -> Iterator[Attribution]:
    """`effects` is [pairs, features]. `medians` is [features], with NaN where the fit recorded none."""
    generator = candidates.generator
    if generator.class_scorer and candidates.class_scores:
        row_medians = medians[pairs.find_features(CandidateStatistic.ROW_FEATURE)].tolist()
        formatter.feature_medians |= zip(generator.class_scorer.numeric_specs, row_medians, strict=True)
        yield from _describe_class_scores(formatter, generator.class_scorer, candidates.class_scores, pairs, effects)
    days_per_unit = formatter.extractor.profile.time_unit / MICROS_PER_DAY
    for feature, values, feature_effects, median in zip(
        pairs.feature_specs, pairs.features.T, effects.T, medians, strict=True
    ):
        if feature.statistic not in DESCRIPTION_TEMPLATES:
            continue
        rows = _describe_interactions(formatter, feature, feature.source) if feature.source else ""
        terms = {"noun": CANDIDATE_NOUNS[formatter.query.task_type], "rows": formatter.insert_target_name(rows)}
        description = DESCRIPTION_TEMPLATES[feature.statistic].format(**terms)
        scale = days_per_unit if feature.statistic in DURATION_STATISTICS else 1
        group = _get_group(formatter, generator.domain, feature)
        template, value_format, preference = STATEMENTS[feature.statistic]
        prefix, suffix = (part.format(**terms) for part in template.split("{value}"))
        statements = dict(Phrase.from_description(description).statements)
        if feature.statistic in OCCURRENCE_STATISTICS:
            absent_value = None if feature.statistic in DURATION_STATISTICS else "0"
            statements[absent_value] = "This {noun} is not among {rows}".format(**terms)
        phrase = Phrase(prefix, suffix, value_format, statements)
        yield build_number_attribution(
            group, description, values * scale, feature_effects, median * scale, phrase, preference
        )


def _describe_interactions(formatter: DescriptionFormatter, feature: CandidateFeature, source: CandidateSource) -> str:
    graph = formatter.context.graph
    if feature.statistic in GLOBAL_STATISTICS:
        rows = f"all {describe_all_interactions(source, graph)}"
        if feature.window is None:
            return rows
        if np.isinf(feature.window):
            return f"{rows} ever"
        return f"{rows} in the last {format_duration(feature.window * formatter.extractor.profile.time_unit)}"
    rows = describe_owner_interactions(source, graph)
    names_owner = source.path.parent_links or source.shared_category
    return rows if names_owner or feature.statistic is CandidateStatistic.OWNER_TOTAL else f"its own {rows}"


def _get_group(formatter: DescriptionFormatter, domain: LabelDomain, feature: CandidateFeature) -> FeatureGroup:
    schema = formatter.context.graph.schema
    source = feature.source
    if source is None:  # the age of the item's own row
        table = schema.tables[domain.table_index]
        return FeatureGroup(table.name, table.time_column.name if table.time_column else None)
    if source.shared_category:
        table, column_name = get_feature_source(source.shared_category, schema, formatter.query.target_table)
        return FeatureGroup(table.name, column_name)
    if feature.statistic in GLOBAL_STATISTICS:
        subgroup = GLOBAL_SUBGROUP
    elif feature.statistic is CandidateStatistic.COOCCURRENCE:
        subgroup = "cooccurrence"
    else:
        subgroup = formatter.get_path_subgroup(source.path)
    if source.is_events:
        link = schema.links[source.item_links[0]]
        return FeatureGroup(link.child.name, link.columns[0].name, subgroup)
    return formatter.get_label_group(subgroup)


def _describe_class_scores(
    formatter: DescriptionFormatter,
    scorer: ClassScorer,
    class_scores: ClassScores,
    pairs: CandidatePairs,
    pair_effects: np.ndarray,
) -> Iterator[Attribution]:
    """A class score is a sum over numeric features, text features and the prior, so its effect goes to those terms."""
    rows = pairs.query_index
    numeric_features = class_scores.numeric_features[rows]
    numeric_count = len(scorer.numeric_specs)
    numeric_indices = list(range(numeric_count))
    numeric_terms = np.zeros(numeric_features.shape)
    component_terms = []  # for each component, its columns in `terms`
    if scorer.ridge_weights is not None:
        bins = np.nonzero(scorer.encode_bins(numeric_features))[1].reshape(numeric_features.shape)
        numeric_terms = (scorer.ridge_weights @ scorer.class_codes.T)[bins, pairs.candidate[:, None]]
        component_terms.append(numeric_indices)
    text_codes = class_scores.predicted_codes[len(component_terms) :]
    text_terms = [(codes[rows] * scorer.class_codes[pairs.candidate]).sum(1) for codes in text_codes]
    component_terms += [[numeric_count + index] for index in range(len(text_terms))]
    priors = scorer.class_priors[pairs.candidate]
    # The offset gives the prior the whole effect when every term is 0.
    prior_term = priors - 1 / len(scorer.class_priors) + 1e-9
    terms = np.column_stack([numeric_terms, *text_terms, prior_term])
    prior_index = terms.shape[1] - 1

    score_columns = pairs.find_features(CandidateStatistic.CLASS_SCORE, CandidateStatistic.CLASS_MARGIN)
    effects = distribute_effect(pair_effects[:, score_columns].sum(1), terms)
    for indices, column in zip(component_terms, pairs.find_features(CandidateStatistic.COMPONENT_SCORE), strict=True):
        with_prior = [*indices, prior_index]
        effects[:, with_prior] += distribute_effect(pair_effects[:, column], terms[:, with_prior])
    effects[:, numeric_indices] += pair_effects[:, pairs.find_features(CandidateStatistic.ROW_FEATURE)]
    effects[:, [prior_index]] += pair_effects[:, pairs.find_features(CandidateStatistic.CLASS_INDEX)]

    specs = [*scorer.numeric_specs, *(feature.spec for feature in scorer.text_features)]
    values = np.column_stack([numeric_features, *text_terms])
    yield from formatter.describe_features(specs, values, effects[:, :prior_index])
    description = formatter.insert_target_name("this class's share of all known values")
    group = formatter.get_label_group(GLOBAL_SUBGROUP)
    phrase = Phrase.from_description(description, ValueFormat.FRACTION)
    typical = float(np.median(scorer.class_priors))
    yield build_number_attribution(group, description, priors, effects[:, prior_index], typical, phrase)
