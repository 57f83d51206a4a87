"""Each entity's event rate over time: arrival, aging, bursts, inactive intervals and churn."""

import numpy as np

from duckrt.pretraining.synthetic.state import GeneratorState, standardize

MIN_INITIAL_ENTITY_COUNT = 3


def sample_arrival_times(state: GeneratorState, entity_count: int, is_established: bool) -> np.ndarray:
    """[entities] sorted times: a cohort at time 0, then a rising or falling stream, optionally once per cycle."""
    rng = state.rng
    arrival_times = state.period_count * rng.random(entity_count) ** state.sample_log_uniform(0.5, 1.8)
    if state.sample_bernoulli(0.15):
        arrival_times = np.floor(arrival_times / state.cycle_length) * state.cycle_length
    initial_fraction = rng.choice([0.03, 0.15, 0.5, 1.0], p=[0.35, 0.3, 0.2, 0.15])
    is_initial = rng.random(entity_count) < (rng.uniform(0.85, 1.15) if is_established else initial_fraction)
    is_initial[:MIN_INITIAL_ENTITY_COUNT] = True
    return np.sort(np.where(is_initial, 0.0, arrival_times))


def sample_activity_propensity(state: GeneratorState, activity_trait: np.ndarray) -> np.ndarray:
    """[entities] constant part of the log event rate. Observed columns predict it through `activity_trait`."""
    rng = state.rng
    entity_count = len(activity_trait)
    noise = rng.exponential(size=entity_count) if state.sample_bernoulli(0.4) else rng.standard_normal(entity_count)
    return standardize(standardize(noise) + rng.uniform(0, 1) * activity_trait).clip(max=3.5)


def sample_active_periods(
    state: GeneratorState,
    arrival_times: np.ndarray,
    level: np.ndarray,
    activity_propensity: np.ndarray,
    frailty_trait: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the [periods, entities] activity mask and the [entities] churn times, which are inf without churn."""
    rng = state.rng
    entity_count = len(arrival_times)
    weibull_scale = state.period_count * state.sample_log_uniform(0.06, 3)
    frailty = np.exp(
        rng.uniform(0, 1) * rng.standard_normal(entity_count)
        - rng.uniform(0, 0.8) * activity_propensity
        + rng.normal(0, 0.4) * frailty_trait
    )
    # Below 1 the hazard falls with age, as for customers. Above 1 it rises, as for athletes and machines.
    weibull_shape = state.sample_log_uniform(0.45, 2.2)
    age = np.maximum(state.periods - arrival_times, 0).astype(np.float32)
    hazard = weibull_shape / weibull_scale * ((age + 0.5) / weibull_scale) ** (weibull_shape - 1) * frailty
    hazard *= np.exp(-rng.uniform(0, 1) * state.sample_bernoulli(0.7) * level)
    if state.sample_bernoulli(0.2):
        is_renewal_period = state.periods % max(round(state.cycle_length), 2) == 0
        hazard *= np.where(is_renewal_period, 0.85 * state.cycle_length, 0.15)
    has_arrived = state.periods >= np.floor(arrival_times)
    has_churned = np.cumsum(hazard * has_arrived, axis=0) > rng.exponential(size=entity_count)
    churn_times = np.where(has_churned[-1], has_churned.argmax(axis=0) + 1.0, np.inf)
    if state.sample_bernoulli(0.35):
        is_single_period = rng.random(entity_count) < rng.uniform(0.2, 0.9) / (1 + np.exp(1.5 * activity_propensity))
        is_single_period[:MIN_INITIAL_ENTITY_COUNT] = False
        churn_times = np.where(is_single_period, np.floor(arrival_times) + 1, churn_times)
    is_active = has_arrived & (state.periods < churn_times)
    if state.sample_bernoulli(0.65):
        is_active &= _sample_on_off_chain(state, has_arrived, activity_propensity)
    return is_active, churn_times


def _sample_on_off_chain(state: GeneratorState, has_arrived: np.ndarray, activity_propensity: np.ndarray) -> np.ndarray:
    """[periods, entities] two-state Markov chain. A higher `activity_propensity` makes a pause less likely."""
    rng = state.rng
    entity_count = len(activity_propensity)
    pause_probability = np.minimum(
        state.sample_log_uniform(0.01, 0.3) * np.exp(-rng.uniform(0, 1) * activity_propensity), 0.8
    )
    resume_probability = np.minimum(state.sample_log_uniform(0.04, 0.5) * rng.lognormal(0, 0.7, entity_count), 0.9)
    uniform = rng.random(has_arrived.shape, dtype=np.float32)
    is_on = np.ones(has_arrived.shape, dtype=bool)
    for period in range(1, state.period_count):
        stays_on = uniform[period] > pause_probability
        resumes = uniform[period] < resume_probability
        is_on[period] = np.where(is_on[period - 1], stays_on, resumes) | ~has_arrived[period - 1]
    return is_on


def sample_event_rates(
    state: GeneratorState,
    arrival_times: np.ndarray,
    level: np.ndarray,
    activity_propensity: np.ndarray,
    cluster: np.ndarray,
    decays_with_age: bool,
) -> np.ndarray:
    """[periods, entities] relative event rates during active periods, with a geometric mean of 1."""
    rng = state.rng
    entity_count = len(arrival_times)
    age = np.maximum(state.periods - np.floor(arrival_times), 0).astype(np.float32)
    log_rate = (rng.uniform(0.3, 1.7) * activity_propensity).astype(np.float32) + rng.uniform(0, 0.6) * level
    if decays_with_age:
        min_rate = state.sample_log_uniform(0.003, 0.2)
        # The initial cohort was created before the data starts.
        age += np.where(arrival_times == 0, rng.exponential(state.period_count / 4, entity_count), 0).astype(np.float32)
        log_rate += np.log(min_rate + (1 + age / state.sample_log_uniform(0.5, 10)) ** -rng.uniform(0.7, 2.2))
    elif state.sample_bernoulli(0.3):
        log_rate += np.log1p(-0.8 * np.exp(-age / state.sample_log_uniform(1, 15)))
    if state.sample_bernoulli(0.8):
        log_rate += rng.uniform(0.1, 0.9) * state.sample_autoregressive(entity_count, state.sample_log_uniform(2, 40))
    if state.sample_bernoulli(0.4):
        is_burst = state.sample_autoregressive(entity_count, state.sample_log_uniform(0.5, 3)) > rng.uniform(1.3, 2.3)
        log_rate += np.float32(rng.uniform(0.8, 2.3)) * is_burst
    if state.sample_bernoulli(0.4):
        phases = rng.random() + rng.choice([0.05, 1.0]) * rng.random(cluster.max() + 1)
        amplitude = rng.exponential(rng.uniform(0.2, 0.8), entity_count).clip(max=2.5)
        log_rate += state.compute_seasonality(phases)[:, cluster] * amplitude.astype(np.float32)
    log_rate += rng.uniform(0, 0.45) * state.sample_global_trend()[:, None]
    return np.exp(log_rate - log_rate.mean())
