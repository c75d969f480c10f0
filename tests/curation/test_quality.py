# ruff: noqa: RUF001
import json
import re

import jsonschema
import pyarrow as pa
import pytest

import etl
from etl.curation.quality.options import RuleSet
from etl.curation.quality.step import judge
from etl.errors import SpecError
from etl.spec.schema import json_schema
from tests.curation.dedup import built, kept
from tests.curation.documents import prose
from tests.inline import build_inline
from tests.tables import ROW, rejected, shard_bytes, stored, write

TEXT = ROW | {"text": {"type": "copy", "column": "text"}}
ALL = ["gopher", "gopher_repetition", "c4", "fineweb"]
OTHER_LANGUAGES = {
    "Chinese": "清晨的市场已经挤满了人，卖菜的农民把新鲜的青菜摆在路边。"
    "一位老人慢慢走过来，问今天的价钱怎么样。\n"
    "摊主笑着说：“比昨天便宜一些，您多买点吧。”\n"
    "孩子们背着书包跑过街道，远处传来学校的铃声。太阳升起以后，雾气渐渐散去，小城又开始了忙碌的一天。",
    "Japanese": "朝の市場はもう人でいっぱいで、農家の人が新鮮な野菜を道ばたに並べています。"
    "おじいさんがゆっくり歩いてきて、今日の値段を聞きました。\n"
    "店の主人は笑って、昨日より少し安いと答えます。"
    "子どもたちは通りを走り、遠くで学校の鐘が鳴りました。霧が晴れると、町の一日が始まります。",
    "Thai": "ตลาดตอนเช้าเต็มไปด้วยผู้คน ชาวนานำผักสดมาวางขายริมถนน ชายชราคนหนึ่งเดินมาช้าๆ แล้วถามราคาของวันนี้\n"
    "แม่ค้ายิ้มและบอกว่าถูกกว่าเมื่อวานเล็กน้อย เด็กนักเรียนสะพายกระเป๋าวิ่งผ่านไป เสียงระฆังของโรงเรียนดังมาจากที่ไกล "
    "เมื่อดวงอาทิตย์ขึ้นหมอกก็จางหายและเมืองก็เริ่มวันใหม่",
    "German": "Am Morgen ist der Markt schon voller Leute, und die Bauern legen ihr frisches Obst an den Rand des "
    "Platzes. Ein alter Mann kommt langsam heran und fragt nach dem Preis. Der Bauer lacht, denn heute kostet alles "
    "etwas weniger als gestern. Kinder laufen mit ihren Taschen vorbei. Wenn sich der Nebel hebt, beginnt in dieser "
    "kleinen Stadt ein neuer Tag.",
    "Indonesian": "Pada pagi hari pasar sudah penuh dengan orang, dan para petani menaruh sayuran segar di tepi jalan. "
    "Seorang kakek datang perlahan untuk menanyakan harga hari ini. Penjual itu tertawa karena semuanya lebih murah "
    "dari kemarin. Anak sekolah berlari sambil membawa tas mereka. Ketika kabut mulai hilang, kota kecil yang tenang "
    "memulai kesibukan baru lagi.",
    "Russian": "Утром рынок уже полон людей, и крестьяне раскладывают свежие овощи вдоль дороги. Старик медленно "
    "подходит к ним и спрашивает про сегодняшние цены. Продавец смеётся, потому что всё стоит немного дешевле, чем "
    "вчера. Дети бегут мимо со своими сумками, пока вдали звенит школьный звонок. Когда туман рассеивается, в "
    "маленьком городе начинается новый трудовой день.",
}


def rows(*texts, first=0):
    return {"row": list(range(first, first + len(texts))), "text": pa.array(texts, pa.string())}


def reasons(name, texts, **options):
    failed = judge(name, pa.array(texts), RuleSet.model_validate({name: options}).named[1]).failed
    return [next((reason for reason, mask in failed.items() if mask[row]), None) for row in range(len(texts))]


def test_each_row_is_counted_under_the_first_rule_that_it_breaks(tmp_path):
    texts = [
        prose(0),
        "Too short, and with a { too.",
        None,
        prose(1).replace(" ", " #"),
        "\n".join([prose(2, 3)] * 2),
        prose(3) + "\nThis line has a { in it.",
        prose(4).replace(".\n", " and\n"),
        prose(5) + "".join(f"\nSee page {n}." if n % 2 else f"\nPart {n} ends." for n in range(14)),
        f"Home | About\n{prose(7).replace('.', '.[12]', 1)}\nPlease enable JavaScript here.\nLog in",
    ]
    data, _ = built(tmp_path, {"a": rows(*texts)}, TEXT, quality={"column": "text", "rules": ALL})
    assert data.filtered == {
        "gopher: too few words": 2,
        "gopher: too many hashes": 1,
        "gopher_repetition: repeated lines": 1,
        "c4: curly bracket": 1,
        "c4: too few sentences": 1,
        "fineweb: too many short lines": 1,
    }
    assert stored(data, by="row").to_pydict() == {"row": [0, 8], "text": [texts[0], prose(7)]}
    assert data.manifest.accounts.counters == {
        "c4: removed lines without terminal punctuation": 2,
        "c4: removed lines about JavaScript": 1,
    }
    assert data.transform({"row": 1, "text": texts[1]})["text"] == [texts[1]]


def test_later_rules_see_the_edits_of_earlier_ones(tmp_path):
    text = prose(0) + "\nMenu" * 30
    for rules, expected in ((["c4", "fineweb"], [0, 1]), (["fineweb", "c4"], [1])):
        derived = {"derive": {"text": "body", "size": "length(text)"}, "output": rules[0]}
        source = {"a": {"row": [0, 1], "body": [text, prose(1)]}}
        features = ROW | {"size": {"type": "copy", "column": "size"}}
        data, _ = built(tmp_path, source, features, quality={"rules": rules}, **derived)
        assert stored(data, by="row").to_pydict() == {"row": expected, "size": [len(prose(row)) for row in expected]}


def test_changed_thresholds_rebuild_as_a_fresh_build_would(tmp_path):
    files = {"a": rows(prose(0), prose(1, 1), "The end of it."), "b": rows(None, None, first=3)}
    assert kept(built(tmp_path, files, quality={"rules": "gopher"})[0]) == [0]
    assert built(tmp_path, quality={"rules": {"gopher": {"min_words": 50}}})[0].version == 1
    lenient = {"rules": [{"gopher": {"min_words": 10, "min_stop_words": None}}]}
    later, fresh = (built(tmp_path, quality=lenient, output=output)[0] for output in ("out", "fresh"))
    assert kept(later) == [0, 1]
    assert sorted(shard_bytes(later).values()) == sorted(shard_bytes(fresh).values())


def test_text_that_is_not_utf8_is_rejected(tmp_path):
    texts = pa.array([prose(0).encode()] * 20 + [prose(1).encode() + b"\xf7\x80"]).view(pa.string())
    data, _ = built(tmp_path, {"a": {"row": list(range(21)), "text": texts}}, quality={"rules": ALL})
    assert [(own["row"], own["reason"]) for own in rejected(data)] == [(20, "invalid value")]


@pytest.mark.parametrize("name", ALL)
def test_prose_in_other_languages_and_with_windows_line_ends_passes(name):
    texts = [*OTHER_LANGUAGES.values(), prose(0).replace("\n", "\r\n\r\n")]
    assert reasons(name, texts) == [None] * len(texts)
    if name == "c4":
        assert judge(name, pa.array(texts), RuleSet(c4={}).c4).edited.to_pylist() == [*texts[:-1], prose(0)]


def test_junk_without_spaces_is_still_dropped():
    assert reasons("gopher", ["首页登录", "价格 " + "1000 " * 80]) == ["too few words", "too few alphabetic words"]
    assert reasons("gopher_repetition", ["快来购买吧。" * 40]) == ["top 2-gram"]
    assert reasons("fineweb", ["首页\n新闻\n联系我们"]) == ["too few punctuated lines"]


def test_stop_words():
    keywords = "cheap running shoes best price café outlet online store discount sale buy now free shipping deals fast "
    texts = [(keywords + keywords.replace("café", "boots")) * 2, OTHER_LANGUAGES["German"], prose(0)]
    assert reasons("gopher", texts) == ["too few stop words", None, None]
    assert reasons("gopher", texts, stop_words=["der", "und"]) == ["too few stop words", None, "too few stop words"]


def test_punctuation_counts_against_english_only():
    texts = [re.sub(r"(\w{5}) ", r"\1, ", text) for text in (prose(0), OTHER_LANGUAGES["Russian"] + " to be")]
    assert reasons("gopher", texts) == ["too few alphabetic words", None]


def test_real_chinese_fares_no_worse_than_english(real_data):
    def shares(language):
        records = json.loads((real_data / "text" / f"alpaca_{language}_demo.json").read_bytes())
        texts = [own["output"] for own in records if len(own["output"].encode()) > 500]
        return [reasons(name, texts).count(None) / len(texts) for name in ALL]

    for chinese, english in zip(shares("zh"), shares("en"), strict=True):
        assert chinese > max(0.7, english - 0.1)


def test_an_editor_accepts_each_form_and_knows_the_options():
    def is_valid(**keys):
        return validator.is_valid({"source": "a", "output": "b", "features": ROW} | keys)

    validator, benchmark = jsonschema.Draft202012Validator(json_schema()), {"path": "a", "columns": "b", "header": True}
    for rules in ("c4", ALL, ["c4", {"gopher": {"min_words": 5}}], {"c4": None, "gopher": {"max_words": None}}):
        assert is_valid(quality={"rules": rules})
    for against in ("a", benchmark, ["a", benchmark]):
        assert is_valid(decontaminate={"against": against})
    assert not is_valid(quality={"rules": {"gopher": {"min_word": 5}}})


@pytest.mark.parametrize(
    ("quality", "message"),
    [
        ({"rules": ["gofer"]}, r"no rules named `gofer`. Did you mean `gopher`\?$"),
        ({"rules": {"fine_web": {}}}, "Did you mean `fineweb`"),
        ({"rules": {"gopher": {"min_word": 5}}}, "unknown option `min_word` in `gopher`. Did you mean `min_words`"),
        ({"rules": {"fineweb": {"max_short_lines": 67}}}, "`max_short_lines`: expected less than or equal to 1"),
        ({"rules": {"gopher": {"min_words": 9, "max_words": 8}}}, "`min_words`: it is above `max_words`"),
        ({"rules": [{"gopher": None, "min_words": 5}]}, "each entry has one name"),
        ({"rules": ["c4", "c4"]}, "`c4` twice"),
        ({"rules": []}, "`rules` is empty"),
        ({"rules": "c4", "column": "txt"}, "Did you mean `text`"),
        ({"rules": "c4", "column": "row"}, "column `row` holds int64, not text"),
    ],
)
def test_errors(tmp_path, quality, message):
    with pytest.raises(SpecError, match=message):
        built(tmp_path, {"a": rows("x")}, quality=quality)


def test_rules_for_some_sources_spare_the_others(tmp_path):
    for first, name in enumerate(("web", "books")):
        write(tmp_path / f"{name}.parquet", {"row": [first, first + 2], "text": ["Too short.", "Short"]})
    sources = {name: str(tmp_path / f"{name}.parquet") for name in ("web", "books")}
    spec = {"sources": sources, "output": str(tmp_path / "out"), "features": ROW, "dedup": {"column": "text"}}
    result = build_inline(spec | {"quality": {"rules": ["gopher"], "sources": "web"}})
    assert (kept(etl.Dataset(spec["output"])), result.accounts.filtered) == ([1, 3], {"gopher: too few words": 2})
    with pytest.raises(SpecError, match=r"no entry `webb`\. Did you mean `web`"):
        build_inline(spec | {"quality": {"rules": ["gopher"], "sources": ["webb"]}})
