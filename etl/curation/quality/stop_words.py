"""Gopher's English stop words, and common words that show a document to be in another language."""

ENGLISH = ("the", "be", "to", "of", "and", "that", "have", "with")

# Letters outside ASCII show most languages. These use few or none, and no word here is common in English.
_OTHER_LANGUAGES = {
    "Afrikaans, Dutch": "het een en dat niet nie zijn voor vir ook wat te op aan maar",
    "Albanian": "dhe nga nuk ka si",
    "Basque": "eta ez bat dira izan zen ere edo baina",
    "Bosnian, Croatian, Slovene": "je se na za su od koji kao ali ki tudi pa",
    "Catalan, French, Spanish": "de la le les des du et une est dans pour que qui el los las del por una es els amb y",
    "Danish, Norwegian, Swedish": "og och det som er til av af ikke inte att ett med har",
    "Estonian, Finnish": "ja ei oli ole kui ning aga ovat joka mutta kun tai sen",
    "German": "der das und ist nicht mit von zu ein eine auf sich dem im sie",
    "Hausa, Somali": "da ya ta ba cikin kuma wanda oo iyo ku ee uu ay waa",
    "Indonesian, Malay": "yang dan di ini itu dengan untuk dari tidak pada akan adalah",
    "Irish, Welsh": "agus ar ag bhfuil yn yr mae ac wedi",
    "Italian, Portuguese, Romanian": "il che della sono gli nel un e em um uma com os dos para ao cu din",
    "Latin": "non cum ut sed quod quae sunt esse",
    "Malagasy": "ny sy ary dia izay amin",
    "Swahili": "wa kwa ni katika cha kama",
    "Tagalog": "ang ng sa mga nang ito",
    "Uzbek": "va bu bilan uchun ham bir",
    "Xhosa, Zulu": "ukuthi ukuba futhi kodwa noma okanye kanye kunye uma kakhulu",
}
OTHER = tuple(word for words in _OTHER_LANGUAGES.values() for word in words.split())
# A document is in another language if this share of its words are among those, or have a letter outside ASCII.
OTHER_SHARE = 0.06
