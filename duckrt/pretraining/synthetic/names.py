"""Names for tables, columns and categories: realistic in some databases, anonymized in others."""

from collections.abc import Collection
from enum import Enum, auto

import numpy as np


class TableKind(Enum):
    ACTOR = auto()  # entities that cause events
    ITEM = auto()  # entities that events refer to
    GROUP = auto()  # parents of actors, items and other groups
    ACTION = auto()  # events at an actor's own rate
    LINE_ITEM = auto()  # child events with their parent's time
    REACTION = auto()  # child events that follow their parent
    RECURRING = auto()  # events at regular intervals
    CONTEST = auto()
    CONTEST_ENTRY = auto()
    MILESTONE = auto()
    CHURN = auto()
    JUNCTION = auto()  # a many-to-many table with no time column
    DEMAND = auto()  # one row for each entity and period
    SPELL = auto()  # rows that stay open until an end date


# Each theme lists singular nouns for each TableKind, in order, separated by "|".
THEMES = (
    "customer shopper buyer | product article listing | region store brand segment | order purchase visit"
    " | order_line basket_item | refund review shipment | invoice subscription_payment | campaign promotion"
    " | response redemption | reward coupon | account_closure | assortment"
    " | sale | subscription deal",
    "user member author | topic thread page | community country channel | post message session edit"
    " | attachment mention | comment vote reply like | renewal digest | contest poll | submission ballot"
    " | badge trophy | deactivation | tagging"
    " | usage_total | membership report",
    "player athlete rider | venue course sponsor | team club league nation | training_session challenge"
    " | attempt split | injury penalty appeal | wage assessment | game tournament race | result appearance"
    " | award record | retirement | affiliation"
    " | attendance_total | contract",
    "patient resident | treatment drug clinician | clinic ward district | encounter admission consultation"
    " | prescription procedure | lab_result follow_up claim | checkup refill | screening_round"
    " | screening | referral | discharge | coverage"
    " | consumption | stay",
    "account client borrower | merchant fund card | branch sector bank | transaction transfer trade"
    " | posting fee | dispute repayment alert | statement instalment | auction review_cycle | bid audit"
    " | upgrade | closure default | mandate"
    " | turnover | loan application",
    "student learner | lesson course exercise | school department cohort | study_session enrolment"
    " | answer step | feedback grade | tuition_payment report | exam term | exam_result attendance"
    " | certificate | withdrawal | syllabus"
    " | activity_total | placement",
    "machine vehicle device | part operator route | site fleet manufacturer | job trip reading"
    " | operation leg | fault repair ticket | service calibration | inspection_round shift"
    " | inspection output | overhaul | decommissioning | compatibility"
    " | output_total | lease work_order",
    "subscriber listener viewer | title track show | genre studio plan market | play download booking"
    " | segment_view extra | rating share complaint | charge billing_event | release premiere"
    " | chart_entry viewing | achievement | cancellation | catalogue_entry"
    " | play_total | trial",
)

COLUMN_NAMES = {
    "measure": "score weight height temperature level index speed length pressure age margin signal",
    "amount": "amount price value cost revenue duration total distance income size fee spend",
    "count": "quantity units views clicks attempts items visits errors guests pages goals days",
    "sparse": "discount points bonus tip penalty_amount delay overtime refund_amount damage tax",
    "rating": "rating stars grade satisfaction priority severity quality mark",
    "fraction": "rate share ratio progress utilisation accuracy confidence completion",
    "flag": "is_active completed verified is_premium won failed returned flagged approved late is_new online",
    "code": "status_code type_id reason_code class zone variant",
    "text": "comment title note description summary message subject",
    "rank": "position rank place finish",
    "total": "balance running_total points_to_date cumulative_score",
    "time": "date created_at timestamp ts event_time occurred_at recorded_at",
    "created_at": "created_at joined_at first_seen start_date registered_at",
    "birth": "birth_date origin_date founded_on",
    "end": "ended_at closed_at cancelled_at resolved_at end_date",
    "due": "due_date expires_on target_date",
}

CATEGORY_VALUES = {
    "status": "completed pending cancelled failed open closed approved rejected",
    "channel": "web mobile store phone email partner social referral",
    "tier": "basic standard premium gold silver trial enterprise free",
    "area": "north south east west central coastal urban rural",
    "country": "France Brazil Japan Canada India Germany Kenya Spain Mexico Italy",
    "method": "card cash transfer voucher wallet cheque credit manual",
    "colour": "red blue green black white grey yellow brown",
    "type": "regular special express bulk internal external seasonal other",
    "category": "home sport food music travel health books garden toys tools",
    "source": "search advert direct import api survey event friend",
}


class NameGenerator:
    """Samples one theme and one naming convention, and applies them to a whole database."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.is_anonymized = rng.random() < 0.3
        self.uses_camel_case = rng.random() < 0.2
        self.uses_bare_id = rng.random() < 0.4
        theme = THEMES[rng.integers(len(THEMES))]
        self.nouns = dict(zip(TableKind, (nouns.split() for nouns in theme.split("|")), strict=True))
        self.singular_names: dict[str, str] = {}  # by table name

    def sample_table_name(self, kind: TableKind) -> str:
        if self.is_anonymized:
            noun = f"table_{len(self.singular_names)}"
        else:
            noun = self._sample_unused(self.nouns[kind], self.singular_names.values())
        name = _pluralize(noun)
        self.singular_names[name] = noun
        return name

    def get_key_name(self, table_name: str) -> str:
        return self._apply_case("id" if self.uses_bare_id else f"{self.singular_names[table_name]}_id")

    def get_link_name(self, parent_name: str, used_names: Collection[str]) -> str:
        name = self._apply_case(f"{self.singular_names[parent_name]}_id")
        while name in used_names:
            name = self._apply_case(f"other_{name}")
        return name

    def sample_column_name(self, kind: str, used_names: Collection[str]) -> str:
        """`kind` is "category" or a key of COLUMN_NAMES."""
        if self.is_anonymized and kind not in ("time", "created_at", "end"):
            return f"feature_{sum(name.startswith('feature_') for name in used_names)}"
        candidates = list(CATEGORY_VALUES) if kind == "category" else COLUMN_NAMES[kind].split()
        return self._sample_unused([self._apply_case(name) for name in candidates], used_names)

    def sample_category_values(self, column_name: str, category_count: int) -> list[str]:
        values = CATEGORY_VALUES.get(column_name.lower(), "").split()
        if category_count <= len(values):
            return self.rng.permutation(values)[:category_count].tolist()
        return [f"c{index}" for index in range(category_count)]

    def _sample_unused(self, candidates: list[str], used_names: Collection[str]) -> str:
        unused = [name for name in candidates if name not in used_names]
        return str(self.rng.choice(unused)) if unused else f"{candidates[0]}_{len(used_names)}"

    def _apply_case(self, name: str) -> str:
        return "".join(word[0].upper() + word[1:] for word in name.split("_")) if self.uses_camel_case else name


def _pluralize(noun: str) -> str:
    if noun[-1].isdigit():
        return noun
    if noun.endswith("y") and noun[-2] not in "aeou":
        return noun[:-1] + "ies"
    return noun + ("es" if noun.endswith(("s", "ch", "x")) else "s")
